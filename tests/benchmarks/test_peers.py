"""The comparison's arithmetic. Running the peers takes an hour, and is left to `make benchmark`."""

from benchmarks.peers import report
from benchmarks.peers.entrant import PLAIN, Answer, Setting
from benchmarks.peers.ours import SPECULATION

PEERS = ("llama.cpp F16", "llama.cpp Q8_0", "llama.cpp Q4_0", "transformers")


def answers_at(*speeds, first_seconds=1.0):
    return [Answer(tuple(range(11)), 1, first_seconds, first_seconds + 10 / speed) for speed in speeds]


def table(capsys):
    return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]


def test_a_peer_is_judged_by_its_best_mode_in_each_column(capsys):
    answers = {(f"Paceline {form}", SPECULATION): answers_at(20) for form in ("bf16", "int8", "int4")}
    for name in (report.OURS, *PEERS):
        answers[name, PLAIN] = answers_at(5)
    for name in PEERS:
        answers[name, Setting("draft", 3)] = answers_at(10, first_seconds=9.0)
    report.print_ratios(answers)
    rows = {(row[0], row[1]): (row[2][:4], row[4][:4]) for row in table(capsys)}
    assert rows[report.OURS, "llama.cpp F16, at its best"] == ("2.00", "2.00")
    assert rows[report.OURS, "llama.cpp Q4_0, plain"] == ("4.00", "2.00")


def test_an_answer_of_one_token_has_no_decode_speed_and_is_left_out(capsys):
    single = Answer((1,), 1, 1.0, 1.0)
    answers = {
        (report.OURS, PLAIN): [*answers_at(5, 4), single],
        (report.OURS, SPECULATION): [*answers_at(10, 12), single],
    }
    report.print_tasks(answers, ["qa", "rag", "qa"])
    assert table(capsys) == [["qa", "2.00"], ["rag", "3.00"]]
