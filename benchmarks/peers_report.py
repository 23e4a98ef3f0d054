"""The tables and the drawing of `peers.py`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

_COLOURS = ("#1f5fa8", "#3f9b6b", "#c9822b", "#8a56a8", "#b5443c", "#5f6b73")
_PANEL, _LEFT, _TOP, _LONGEST_BAR, _BAR_PITCH = 480, 130, 70, 290, 16


class Agreement(NamedTuple):
    """Of the replies to requests sent together, those that are the same when each is sent alone."""

    replies: int
    same_text: int
    same_bits: int | None  # The logprobs too, if the server gives them.


@dataclass(frozen=True)
class Turn:
    """One server in one round."""

    group: str
    name: str
    command: str
    round: int
    tokens_per_second: dict[str, float]  # By the table's column.
    first_token_seconds: float
    memory_bytes: int
    runs: list[dict[str, Any]]  # As `surefoot bench --json` has them.
    agreement: Sequence[Any] | None  # An Agreement, which JSON makes a list.


class Ratio(NamedTuple):
    peer: str
    median: float
    least: float
    most: float


def ratios(turns: Sequence[Turn]) -> dict[str, dict[str, Ratio]]:
    """By group and column: the first server's speed over that of the peer with the best median, round by round."""
    found: dict[str, dict[str, Ratio]] = {}
    for group in dict.fromkeys(turn.group for turn in turns):
        members = [turn for turn in turns if turn.group == group]
        for column in _columns(members):
            speeds: dict[str, list[float]] = {turn.name: [] for turn in members}
            for turn in members:
                if column in turn.tokens_per_second:
                    speeds[turn.name].append(turn.tokens_per_second[column])
            own = speeds.pop(members[0].name)
            if own and (medians := {name: median(values) for name, values in speeds.items() if values}):
                best = max(medians, key=medians.__getitem__)
                each = [ours / theirs for ours, theirs in zip(own, speeds[best], strict=False)]
                found.setdefault(group, {})[column] = Ratio(best, median(each), min(each), max(each))
    return found


def agreements(turns: Sequence[Turn]) -> dict[str, Agreement]:
    """By the server's name, summed over the groups."""
    found = {(turn.name, turn.group): turn.agreement for turn in turns if turn.agreement}
    sums = {}
    for name in dict.fromkeys(name for name, _ in found):
        replies, texts, bits = zip(*(counts for (own, _), counts in found.items() if own == name), strict=True)
        sums[name] = Agreement(sum(replies), sum(texts), None if None in bits else sum(bits))
    return sums


def tables(turns: Sequence[Turn]) -> str:
    """In Markdown."""
    columns, rounds = _columns(turns), max(turn.round for turn in turns)
    title = f"Tokens/s, the median of {rounds} rounds" if rounds > 1 else "Tokens/s, one round"
    speeds = [[title, *columns, "First token after launch", "Memory at the end"]]
    for group, name in dict.fromkeys((turn.group, turn.name) for turn in turns):
        own = [turn for turn in turns if (turn.group, turn.name) == (group, name)]
        row = [f"{name}, {group}" if group else name]
        for column in columns:
            values = [turn.tokens_per_second[column] for turn in own if column in turn.tokens_per_second]
            row.append(f"{median(values):,.{int(median(values) < 100)}f}" if values else "-")
        row.append(f"{median(turn.first_token_seconds for turn in own):.1f} s")
        row.append(f"{median(turn.memory_bytes for turn in own) / 2**20:,.0f} MiB")
        speeds.append(row)
    leads = [["The ratio to the best peer: median and range", *columns]]
    for group, cells in ratios(turns).items():
        names = list(dict.fromkeys(turn.name for turn in turns if turn.group == group))
        leads.append([group or names[0], *(_in_words(cells.get(column), len(names) > 2) for column in columns)])
    same = [["Replies that are the same alone and in a batch", "The text", "The text and the logprobs"]]
    for name, (replies, *counts) in agreements(turns).items():
        same.append([name, *("not given" if count is None else f"{count} of {replies}" for count in counts)])
    return "\n\n".join(_markdown(rows) for rows in (speeds, leads, same) if len(rows) > 1)


def chart(turns: Sequence[Turn], title: str) -> str:
    """In SVG: the agreement of each server, and beside it the median ratio of each group in each column."""
    shapes, height = _speed_panel(turns, title)
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * _PANEL} {height}" {style}>',
            f'<rect width="{2 * _PANEL}" height="{height}" fill="#fff"/>',
            *("<g>", *_agreement_panel(turns, height), "</g>"),
            *(f'<g transform="translate({_PANEL})">', *shapes, "</g>"),
            "</svg>\n",
        ]
    )


def _agreement_panel(turns: Sequence[Turn], height: int) -> list[str]:
    servers, kinds = agreements(turns), {"the text": _COLOURS[-1], "and every logprob": _COLOURS[0]}
    shapes = [_heading("Replies that are the same alone and in a batch"), *_legend(kinds)]
    for index, (name, (replies, *counts)) in enumerate(servers.items()):
        y = _TOP + index * (height - _TOP - 24) // len(servers)
        shapes.append(_row_label(name, y, len(kinds)))
        for count, colour in zip(counts, kinds.values(), strict=True):
            label = "not given" if count is None else f"{count / replies:.0%}"
            shapes.append(_labelled_bar(_LEFT, y, _LONGEST_BAR * (count or 0) // replies, colour, label))
            y += _BAR_PITCH
    return shapes


def _speed_panel(turns: Sequence[Turn], title: str) -> tuple[list[str], int]:
    groups = ratios(turns)
    unit = _LONGEST_BAR / max([1, *(ratio.median for cells in groups.values() for ratio in cells.values())])
    colours = dict(zip(groups, cycle(_COLOURS), strict=False))
    shapes, y = [_heading(title), *_legend({group: colour for group, colour in colours.items() if group})], _TOP
    for column in _columns(turns):
        shapes.append(_row_label(column, y, len(groups)))
        for group, cells in groups.items():
            if ratio := cells.get(column):
                label = f"{ratio.median:.1f}\N{MULTIPLICATION SIGN}"
                shapes.append(_labelled_bar(_LEFT, y, round(ratio.median * unit), colours[group], label))
            y += _BAR_PITCH
        y += 12
    peers = {ratio.peer for cells in groups.values() for ratio in cells.values()}
    x, peer = _LEFT + round(unit), peers.pop() if len(peers) == 1 else "the best peer"
    shapes.append(f'<path d="M{x} {_TOP - 6}V{y - 4}" stroke="#222" stroke-dasharray="4 3"/>')
    shapes.append(f'<text x="{x}" y="{y + 12}" text-anchor="middle">{escape(peer)}</text>')
    return shapes, y + 24


def _columns(turns: Iterable[Turn]) -> list[str]:
    return list(dict.fromkeys(column for turn in turns for column in turn.tokens_per_second))


def _in_words(ratio: Ratio | None, with_peer: bool) -> str:
    if ratio is None:
        return "-"
    return f"{ratio.median:.2f} ({ratio.least:.2f} to {ratio.most:.2f})" + f", {ratio.peer}" * with_peer


def _markdown(rows: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _labelled_bar(x: int, y: int, width: int, colour: str, label: str) -> str:
    bar = f'<rect x="{x}" y="{y}" width="{width}" height="14" fill="{colour}"/>'
    return f'{bar}<text x="{x + width + 5}" y="{y + 12}">{escape(label)}</text>'


def _heading(text: str) -> str:
    return f'<text x="16" y="24" font-size="15" font-weight="bold">{escape(text)}</text>'


def _legend(colours: dict[str, str]) -> list[str]:
    pitch = (_PANEL - 32) // max(len(colours), 3)
    return [_labelled_bar(16 + i * pitch, 37, 14, colour, name) for i, (name, colour) in enumerate(colours.items())]


def _row_label(text: str, y: int, bars: int) -> str:
    return f'<text x="{_LEFT - 8}" y="{y + bars * _BAR_PITCH // 2 + 4}" text-anchor="end">{escape(text)}</text>'
