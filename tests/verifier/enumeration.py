"""Every way that a random procedure can go, each with its exact probability."""

from collections import defaultdict


class ReplayedDice:
    """Makes the given choices and then always the first possible one, noting what it passes over."""

    def __init__(self, choices, unexplored):
        self._choices, self._unexplored = choices, unexplored
        self._made = []
        self.probability = 1.0

    def flip(self, probability):
        return bool(self.pick([1 - probability, probability]))

    def pick(self, probabilities):
        if len(self._made) < len(self._choices):
            choice = self._choices[len(self._made)]
        else:
            choice, *others = (index for index, probability in enumerate(probabilities) if probability > 0)
            self._unexplored += [[*self._made, other] for other in others]
        self._made.append(choice)
        self.probability *= probabilities[choice]
        return choice


def outcomes(procedure):
    """The distribution of `procedure(dice)`."""
    found, unexplored = defaultdict(float), [[]]
    while unexplored:
        dice = ReplayedDice(unexplored.pop(), unexplored)
        result = procedure(dice)
        found[result] += dice.probability
    return found
