"""The comparison's arithmetic. Running the peers takes an hour, and is left to `make benchmark`."""

from benchmarks.peers import report
from benchmarks.peers.entrant import PLAIN, Answer, Setting
from benchmarks.peers.heats import HEATS
from benchmarks.peers.ours import SPECULATION

OURS = "Paceline bf16"
PAIRS = [pair for heat in HEATS.values() for pair in heat]


def answers_at(*speeds, first_seconds=1.0):
    return [Answer(tuple(range(11)), 1, first_seconds, first_seconds + 10 / speed) for speed in speeds]


def table(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]


def test_a_peer_is_judged_by_its_best_mode_in_each_column(capsys):
    answers = {(pair.ours, SPECULATION): answers_at(20) for pair in PAIRS}
    for pair in PAIRS:
        answers[pair.peer, PLAIN] = answers_at(5)
        answers[pair.peer, Setting("draft", 3)] = answers_at(10, first_seconds=9.0)
    report.print_ratios(answers, PAIRS)
    rows = {(row[0], row[1]): (row[2][:4], row[4][:4], row[5][:4]) for row in table(capsys)}
    assert rows[OURS, "llama.cpp F16, at its best"] == ("2.00", "1.00", "2.00")
    assert rows[OURS, "llama.cpp Q4_0, plain"] == ("4.00", "1.00", "2.00")


def test_an_answer_of_one_token_has_no_decode_speed_and_is_left_out(capsys):
    single = Answer((1,), 1, 1.0, 1.0)
    answers = {
        (OURS, PLAIN): [*answers_at(5, 4), single],
        (OURS, SPECULATION): [*answers_at(10, 12), single],
    }
    report.print_tasks(answers, ["qa", "rag", "qa"], OURS)
    assert table(capsys) == [["qa", "2.00"], ["rag", "3.00"]]
