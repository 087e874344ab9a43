"""What a chain says when a check fails: the cause, then a remedy."""

EXHAUSTED = "{failure} If it only needs more work, raise Adaptive(max_steps={max_steps})."
UNVERIFIED = "The path has not yet passed its checks twice."
IMPROPER = (
    "The particles ran off to infinity, so the target looks improper: some direction has no "
    "prior or data to confine it. Give every latent a proper prior."
)
NOT_FINITE = (
    "The energy became NaN or infinite. Check that the target is proper, and that the model is "
    "defined wherever a particle or a mean can go."
)
MEMORY = (
    "Particles remember their start in {where} (correlation {memory:.2f} after {moves} moves), "
    "as with separated modes or a funnel. Reparameterise the model, or identify it by an "
    "ordering constraint. In an interacting model, a higher temperature lowers the barriers."
)
DRIFT = (
    "The law is still drifting in {where}. Check that the target is proper, or start nearer to "
    "it with init_strategy."
)
DIVERGENCE = (
    "{share:.1%} of particles diverged, so part of the target, such as the neck of a funnel, is "
    "out of reach. Reparameterise the model (LocScaleReparam for a hierarchy), soften any "
    "singular energy, and look for NaN."
)
WARM_UP = (
    "The warm-up reached {strength:.2g} of the interaction's strength and had not settled. The "
    "answer may lie very far from the prior."
)
RUNAWAY = (
    "The field does not settle, so the free energy may have no minimum. Attraction may outweigh "
    "the prior; or, under a log score, a scale that can approach zero lets the population "
    "collapse onto single observations: fix that scale, or bound it away from zero."
)
MISSED_WELLS = "The field has wells that its witnesses keep missing. Weaken the interaction."
UNSTABLE = (
    "The field is not stable (stability {stability:.2g}): the free energy is flat or at a "
    "saddle, as at a phase transition or under a continuous symmetry. Change the temperature, "
    "or break the symmetry in the model."
)
ROUGH = (
    "The field is too rough to represent (error {error:.2g} in log density). Widen or weaken "
    "the interaction, or ask for fewer draws per chain."
)
STRAY = (
    "Part of mean_field {name!r} rests on too few particles to be estimated, as when an "
    "observation lies very far from the rest and from the prior. Widen the prior, or give the "
    "likelihood heavier tails."
)
INCONSISTENT = (
    "The field is not self-consistent: its last step moved a mean by {effect:.2g} sd. The "
    "interaction may be too stiff, or have no equilibrium."
)
NOISY = (
    "The witnesses leave an error of {error:.2g} sd, where {count} draws per chain need "
    "{tolerance:.2g}. Ask for fewer draws per chain."
)
