"""What a failed check says: the cause, then a remedy."""

from dataclasses import replace

from ..core.solution import Cause, Chain, Finding, Report, Solution

_MESSAGES = {
    Cause.AMPLIFIED: (
        "The free energy is almost flat (curvature {value:.2g}, known only to {limit:.2g}), as "
        "very near a phase transition. Change the temperature a little."
    ),
    Cause.COLLAPSE: (
        "The population has narrowed in {where} beyond what floating point can resolve. Under a "
        "log score, a noise scale that can approach zero lets it collapse onto single "
        "observations: fix that scale, or bound it away from zero. Otherwise centre and rescale "
        "the data, or call numpyro.enable_x64()."
    ),
    Cause.DISAGREEMENT: (
        "Independent clouds disagree about {where} (by {value:.2g} sd, where {limit:.2g} is "
        "allowed): they found different modes or wells, or weigh them differently. Identify the "
        "model (by an ordering constraint, say), or raise num_samples for larger clouds."
    ),
    Cause.DISCREPANCY: (
        "The Stein flow has not converged: its squared discrepancy is {value:.3g} times that of "
        "exact draws. Raise num_steps or num_witnesses, or use the default dynamics."
    ),
    Cause.DISTANT: "The shared values are far from their optimum, so tempering starts again.",
    Cause.DIVERGENCE: (
        "{value:.1%} of particles diverged, so part of the target, such as the neck of a funnel, "
        "is out of reach. Reparameterise the model (LocScaleReparam for a hierarchy), soften any "
        "singular energy, and look for NaN."
    ),
    Cause.DRIFT: (
        "The law is still drifting in {where}. Check that every latent has a proper prior, or "
        "start nearer to the target with init_strategy."
    ),
    Cause.ABSORBED: (
        "The population absorbs the shared value {site!r}: nearly every unit has a bump of its "
        "own, which moves to undo any change in it. This befalls a covariate that is constant "
        "within units. Fix or drop it, give units fewer effects, or lower the learning rate."
    ),
    Cause.FLAT_PROFILE: (
        "The free energy has no minimum in the shared value {site!r}, so the data do not identify "
        "it. A noise scale needs several rows for each unit, or the population takes its place. "
        "Fix that value, or give it a firmer prior."
    ),
    Cause.FREE_ENERGIES: (
        "Independent clouds differ in free energy (sd {value:.2g}, where {limit:.2g} is allowed), "
        "so some missed wells that others found. Raise num_samples for larger clouds, or raise "
        "the temperature or the noise."
    ),
    Cause.IMPROPER: (
        "The particles ran off to infinity, so the target looks improper: some direction has no "
        "prior or data to confine it. Give every latent a proper prior."
    ),
    Cause.INCONSISTENT: (
        "The field is not self-consistent: its last step moved a mean by {value:.2g} sd, where "
        "noise explains {limit:.2g}. Bound any unbounded mean_field value, such as a neuron's "
        "outer weight. Otherwise weaken the interaction, or raise the temperature."
    ),
    Cause.LOST_MODE: (
        "The search found separated modes, of which tempering lost one that {value:.0%} of its "
        "particles were in. Identify the model, or choose a mode with init_strategy."
    ),
    Cause.MEMORY: (
        "Particles remember their start in {where} (correlation {value:.2f}), as with separated "
        "modes or a funnel. Reparameterise the model, or identify it by an ordering constraint."
    ),
    Cause.NO_MINIMUM: (
        "Attraction outweighs the prior (curvature {value:.2g}) and the field runs away, so the "
        "free energy may have no minimum. Weaken the attraction, or bound it."
    ),
    Cause.NOISY: (
        "The cloud leaves an error of {value:.2g} sd, where this many draws per chain need "
        "{limit:.2g}. Ask for fewer draws per chain."
    ),
    Cause.NOT_FINITE: (
        "The energy became NaN or infinite. Check that every latent has a proper prior, and that "
        "the model is defined wherever a particle or a mean can go."
    ),
    Cause.OVERFLOW: (
        "The particles became NaN or infinite. Lower step_size, or use the default dynamics."
    ),
    Cause.PRECISION: (
        "The range of {where} is more than floating point can resolve. The target may be "
        "improper: give every latent a proper prior. If it is proper, centre and rescale the "
        "data, or call numpyro.enable_x64()."
    ),
    Cause.ROUGH: (
        "The field is too rough to represent (error {value:.2g} in log density). Widen or weaken "
        "the interaction, or ask for fewer draws per chain."
    ),
    Cause.ROUNDING: (
        "The log density has rounding noise of {value:.2g}, where {limit:.2g} is allowed, as with "
        "very large counts in float32. Call numpyro.enable_x64(). If the model calls a numerical "
        "solver, tighten its tolerance."
    ),
    Cause.SATURATED: (
        "{value:.1%} of the draws of {where} are nearer to a bound of its support than floating "
        "point can resolve, so their law there is wrong. Call numpyro.enable_x64(), or write the "
        "model on a log or logit scale."
    ),
    Cause.SIMULATION: (
        "The simulated score leaves an error of {value:.2g} sd in each chain, where {limit:.2g} "
        "is allowed. Use score='log', or Langevin, which simulates afresh at every step."
    ),
    Cause.STALLED: (
        "The field stopped improving at {value:.2g} of the interaction's strength: the cloud "
        "cannot follow the wells that it digs. Raise the temperature or the noise."
    ),
    Cause.STRAY: (
        "Part of mean_field {site!r} rests on too few particles to be estimated, as when an "
        "observation lies very far from the rest and from the prior. Widen the prior, or give the "
        "likelihood heavier tails. "
        "If a noise scale can approach zero, bound it away from zero."
    ),
    Cause.UNFINISHED: "Tempering reached {value:.2g} of full strength, and was not yet verified.",
    Cause.UNLEARNT: (
        "The shared value {site!r} has not settled: it may be off by {value:.2g} standard errors, "
        "where {limit:.2g} is allowed. Give it a firmer prior, or lower the learning rate."
    ),
    Cause.UNSTABLE: (
        "The field is at a saddle of the free energy (curvature {value:.2g}), as near a phase "
        "transition. Change the temperature a little."
    ),
    Cause.WALL: (
        "Particles went where {where} has zero density or none. Langevin and Stein follow "
        "gradients, and cannot feel such a wall. Give the latent a constrained support, or use "
        "the default dynamics."
    ),
    Cause.WRONG_LAW: (
        "The Stein flow has not reached the target in {where}: it is off by {value:.2g} sd, where "
        "{limit:.2g} is allowed. Raise num_steps or num_witnesses, or use the default dynamics."
    ),
    Cause.FLAT: (
        "The free energy is flat in {value:.0f} direction(s), as under a continuous symmetry. "
        "One of the equal minima was chosen."
    ),
    Cause.MOVING: "The law was still moving in the last quarter of the path.",
    Cause.REMEMBERED: "Particles remember their start, so this law may not be the stationary one.",
    Cause.WITNESS_NOISE: (
        "The witnesses' noise moves each chain by {value:.2g} sd, and more draws will not remove "
        "it. Raise num_witnesses, with pool=1024 or more to keep the cost linear in the steps."
    ),
    Cause.SHARED_ERROR: (
        "Each chain's draws share an error of {value:.2g} sd, and ArviZ's MCSE allows for only "
        "{limit:.2g}. Use the mcse of fit.summary(), which includes it."
    ),
}
_UNSETTLED = (Cause.DIVERGENCE, Cause.DRIFT, Cause.IMPROPER, Cause.MEMORY, Cause.PRECISION)
_BUDGET = " The budget was spent, so more may help: raise Adaptive(max_steps={budget})."


def explain(finding: Finding | None) -> str | None:
    """A finding in words."""
    if finding is None:
        return None
    where = "the joint distribution" if finding.site is None else f"site {finding.site!r}"
    template = _MESSAGES[finding.cause] + _BUDGET * (finding.budget is not None)
    return template.format(where=where, **finding._asdict())


def report(chain: Chain) -> Report:
    """A chain's report, with its findings in words."""
    return replace(chain.report, failure=explain(chain.failure), remark=explain(chain.remark))


def verdict(solution: Solution, flaw: Finding | None = None) -> str | None:
    """Why the chains, or else their draws with that ``flaw``, cannot be trusted."""
    failures = [chain.failure for chain in solution.chains if chain.failure]
    # A bound that rounding blurs upsets the other checks too.
    if not failures or (flaw and flaw.cause is Cause.SATURATED and failures[0].cause in _UNSETTLED):
        return explain(flaw if flaw and flaw.cause is Cause.SATURATED else solution.failure or flaw)
    return f"A chain did not converge. {explain(failures[0])}"
