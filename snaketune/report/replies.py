"""A reply as a page shows it: the model's own words, apart from what its code printed."""

from typing import TypedDict

from snaketune.evaluate.records import Reply


class ShownRun(TypedDict):
    outcome: str
    code: str
    """Empty where the reply shows it readably already."""
    output: str


def parts_of(reply: Reply, most: int) -> list[str | ShownRun]:
    parts: list[str | ShownRun] = []
    done, most = 0, most if len(reply.text) <= most else most // (len(reply.runs) + 1)
    for run in reply.runs:
        start, end = run["span"]
        code = "" if run["code"].strip() in reply.text else shortened(run["code"], most)
        shown = ShownRun(outcome=run["outcome"], code=code, output=shortened(run["output"], most))
        parts += [shortened(reply.text[done:start], most), shown]
        done = end
    return [part for part in (*parts, shortened(reply.text[done:], most)) if part]


def shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    # The answer is at the end.
    head = most // 3
    gap = f"\n\n[… {len(text) - most:,} characters left out of this page …]\n\n"
    return text[:head] + gap + text[len(text) - (most - head) :]
