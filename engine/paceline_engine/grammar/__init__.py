"""Token masks for structured output, by llguidance.

A client's grammar can crash llguidance, or keep it running or allocating without end. So llguidance runs only
in worker processes, which have limits and can be killed. `worker.py` describes them.
"""
