"""The tables and the drawing of `peers.py`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle
from statistics import median
from typing import Any, NamedTuple

_COLOURS = ("#1f5fa8", "#3f9b6b", "#c9822b", "#8a56a8", "#b5443c", "#5f6b73")
_WIDTH, _LEFT, _LONGEST_BAR, _BAR_PITCH = 640, 130, 440, 16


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
    return "\n\n".join(_markdown(rows) for rows in (speeds, leads) if len(rows) > 1)


def chart(turns: Sequence[Turn], title: str) -> str:
    """In SVG: a bar for the median ratio of each group in each column."""
    groups = ratios(turns)
    unit = _LONGEST_BAR / max([1, *(ratio.median for cells in groups.values() for ratio in cells.values())])
    colours = dict(zip(groups, cycle(_COLOURS), strict=False))
    shapes = [f'<text x="16" y="24" font-size="15" font-weight="bold">{escape(title)}</text>']
    for index, group in enumerate(filter(None, groups)):
        x = _LEFT + index * (_WIDTH - _LEFT) // len(groups)
        shapes.append(_labelled_bar(x, 37, 14, colours[group], group))
    y = 66
    for column in _columns(turns):
        middle = y + len(groups) * _BAR_PITCH // 2 + 4
        shapes.append(f'<text x="{_LEFT - 8}" y="{middle}" text-anchor="end">{escape(column)}</text>')
        for group, cells in groups.items():
            if ratio := cells.get(column):
                label = f"{ratio.median:.1f}\N{MULTIPLICATION SIGN}"
                shapes.append(_labelled_bar(_LEFT, y, round(ratio.median * unit), colours[group], label))
            y += _BAR_PITCH
        y += 12
    peers = {ratio.peer for cells in groups.values() for ratio in cells.values()}
    x, peer = _LEFT + round(unit), peers.pop() if len(peers) == 1 else "the best peer"
    shapes.append(f'<path d="M{x} 60V{y - 4}" stroke="#222" stroke-dasharray="4 3"/>')
    shapes.append(f'<text x="{x}" y="{y + 12}" text-anchor="middle">{escape(peer)}</text>')
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 24}" {style}>'
    return "\n".join([opening, f'<rect width="{_WIDTH}" height="{y + 24}" fill="#fff"/>', *shapes, "</svg>\n"])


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
