"""What the two Gantt charts share: colours, letters and the marks on the time axis."""

import math

from pipeline.trace.recorder import Kind

LINK = "in transit"
# Okabe and Ito's palette, which readers with any colour vision can tell apart.
COLOURS = {
    Kind.DECODE: "#cc79a7",
    Kind.COMPUTE: "#56b4e9",
    Kind.ENCODE: "#d55e00",
    Kind.SEND: "#0072b2",
    Kind.OUTPUT: "#009e73",
    Kind.SAMPLE: "#f0e442",
    Kind.DRAFT: "#a6761d",
    Kind.SKIP: "#bbbbbb",
    Kind.DUMP: "#777777",
    LINK: "#e69f00",
}
LETTERS = {
    Kind.DECODE: "D",
    Kind.COMPUTE: "C",
    Kind.ENCODE: "E",
    Kind.SEND: "S",
    Kind.OUTPUT: "O",
    Kind.SAMPLE: "T",
    Kind.DRAFT: "G",
    Kind.SKIP: "X",
    Kind.DUMP: "F",
}


def unit(seconds: float) -> tuple[float, str]:
    """The factor and name of the unit in which this reads best."""
    return (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")


def ticks(start: float, end: float, most: int) -> list[tuple[float, str]]:
    """Round times and their labels. Always in seconds, since --from and --to are."""
    least = (end - start) / most
    power = math.floor(math.log10(least))
    step = next(size * 10.0**power for size in (1, 2, 5, 10) if size * 10.0**power >= least)
    digits = max(-math.floor(math.log10(step) + 1e-9), 0)
    numbers = range(math.ceil(start / step - 1e-9), math.floor(end / step + 1e-9) + 1)
    return [(number * step, f"{number * step:.{digits}f}") for number in numbers]
