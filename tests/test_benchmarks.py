"""The arithmetic behind the published comparison with other servers."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

REPORT = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "peers_report.py"))
# Tokens a second in three rounds, for chat and for prefill.
SPEEDS = {
    "ours": [(200, 90), (100, 60), (300, 30)],
    "steady": [(100, 20), (80, 20), (100, 20)],
    "<lucky>": [(10, 30), (500, 30), (10, 30)],
}
SAME = {"ours": [8, 8, 8], "steady": [8, 4, 2], "<lucky>": [8, 6, None]}
TURNS = [
    REPORT["Turn"]("int8", name, "", number, {"Chat": chat, "Prefill": prefill}, number, number << 20, [], SAME[name])
    for name, rounds in SPEEDS.items()
    for number, (chat, prefill) in enumerate(rounds, 1)
]


def test_each_cell_is_compared_with_its_best_peer_round_by_round():
    lines = REPORT["tables"](TURNS).splitlines()
    assert "| ours, int8 | 200 | 60.0 | 2.0 s | 2 MiB |" in lines
    assert "| int8 | 2.00 (1.25 to 3.00), steady | 2.00 (1.00 to 3.00), <lucky> |" in lines


def test_a_servers_agreement_counts_once_whatever_the_rounds():
    assert REPORT["tables"](TURNS).splitlines()[-2:] == [
        "| steady | 4 of 8 | 2 of 8 |",
        "| <lucky> | 6 of 8 | not given |",
    ]


def test_the_drawing_has_bars_in_proportion_and_keeps_text_as_text():
    agreement, drawing = ElementTree.fromstring(REPORT["chart"](TURNS, "a < b")).iterfind("{*}g")
    widths = [int(bar.get("width")) for bar in agreement.iterfind("{*}rect")][2:]
    assert [round(8 * width / widths[0]) for width in widths] == [8, 8, 4, 2, 6, 0]
    *_, chat, prefill = drawing.iterfind("{*}rect")
    parity = int(drawing.find("{*}path").get("d")[1:].split()[0]) - int(chat.get("x"))
    assert int(chat.get("width")) == int(prefill.get("width")) == 2 * parity
    assert drawing.find("{*}text").text == "a < b"
