"""Made-up prompts, so that none has been seen before unless it is meant to have been."""

from random import Random

Messages = list[dict[str, str]]

_WHO = ("The baker", "A sailor", "My aunt", "The mayor", "An old teacher", "Our neighbour")
_DID = ("found", "painted", "sold", "repaired", "lost", "described", "borrowed", "buried")
_WHAT = ("a red boat", "the clock", "two maps", "a violin", "the lantern", "some letters")
_WHERE = ("by the river", "in the attic", "at the market", "near the mill", "after the storm")
_ASKS = ("What happened next?", "Tell it as a poem.", "Sum this up.", "Why would that be?")


def story(random: Random, sentences: int) -> str:
    parts = _WHO, _DID, _WHAT, _WHERE
    return " ".join(" ".join(map(random.choice, parts)) + "." for _ in range(sentences))


def question(random: Random, sentences: int) -> Messages:
    return [{"role": "user", "content": f"{story(random, sentences)} {random.choice(_ASKS)}"}]


def conversations(random: Random, count: int) -> list[Messages]:
    """Short and long ones. Some share their start, and some go on from an earlier one."""
    shared = story(random, 8)
    found: list[Messages] = []
    for index in range(count):
        messages = question(random, random.choice((1, 1, 2, 6)))
        if index % 4 == 1:
            messages[0]["content"] = f"{shared} {messages[0]['content']}"
        elif index % 4 == 2:
            reply = {"role": "assistant", "content": story(random, 2)}
            messages = [*found[-1], reply, *messages]
        found.append(messages)
    return found
