"""Write docs/api.md from the docstrings. A test checks that it is current."""

import inspect
from pathlib import Path
from typing import Any

import numpyro_vpsa

TARGET = Path(__file__).with_name("api.md")
INTERNAL = {"solutions", "prepare", "complain"}


def _entry(heading: str, name: str, value: Any, call: bool = True) -> str:
    title = name
    if call:
        parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        title += str(inspect.Signature(bare))
    return f"{heading} {name}\n\n```text\n{title}\n\n{inspect.getdoc(value)}\n```\n"


def render() -> str:
    parts = ["# API reference\n\nMade from the docstrings by `python docs/make_api.py`.\n"]
    results = ("Fit", "Phase", "Comparison", "Simulation", "ConvergenceError", "ConvergenceWarning")
    for name in numpyro_vpsa.__all__:
        value = getattr(numpyro_vpsa, name)
        parts.append(_entry("##", name, value, call=name not in results))
        for member, item in vars(value).items() if inspect.isclass(value) else ():
            is_method = inspect.isfunction(item)
            if (
                member[0] != "_"
                and member not in INTERNAL
                and (is_method or isinstance(item, property))
            ):
                parts.append(_entry("###", f"{name}.{member}", item, call=is_method))
    return "\n".join(parts)


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
