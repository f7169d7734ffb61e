"""The end of --help: every datatype, with the plugins' own words and options."""

import textwrap

from pipeline.comm.codecs import datatypes, plugins

_BUILT_IN = {
    "f32": "exact",
    "f16, bf16": "16-bit floats",
    "f32_sparsity, sparse": "each row's largest values, as f32 or f16",
    "q8_0, q4_0, q2_k": "llama.cpp's block types",
    "rot2, rot3, rot4, rot6": "outliers apart, the rest rotated and quantised to that many bits",
    "auto": "times each link, and picks the most exact type that hides behind compute",
}
_COLUMN = 26


def datatype_help() -> str:
    lines = ["datatypes:", *(_row(f"  {names}", about) for names, about in _BUILT_IN.items())]
    for plugin in filter(None, map(plugins.registered.get, datatypes.names())):
        state = " (keeps state, so results are not exact)" * plugin.stateful
        lines.append(_row(f"  {plugin.name}", plugin.help + state))
        for key, option in plugin.options.items():
            limits = [
                f"{label} {value}"
                for label, value in (("at least", option.low), ("at most", option.high))
                if value is not None
            ]
            if option.choices is not None:
                limits.append("one of " + ", ".join(map(str, option.choices)))
            facts = "; ".join([*limits, f"default: {option.default}"])
            lines.append(_row(f"    :{key}=VALUE", f"{option.help} ({facts})"))
    for name, reason in plugins.broken.items():
        if name not in plugins.registered:
            lines.append(_row(f"  {name}", f"unusable: {reason}"))
    return "\n".join(lines) + "\n"


def _row(term: str, about: str) -> str:
    first, rest = f"{term}  ".ljust(_COLUMN), " " * _COLUMN
    text = " ".join(about.split())
    return textwrap.fill(text, 80, initial_indent=first, subsequent_indent=rest) or term
