import numpy as np

from surefoot.speculation.budget import StepCosts, best_total

# Up to four rows are free, and then time grows in step with them.
COSTS = StepCosts(np.array([1, 1, 1, 1.5, 2, 4, 8]), drafter_share=0, block_rows=4)


def test_free_rows_are_always_filled():
    assert best_total(np.array([[0.2, 0.02, 0.01, 0.001]]), 1, COSTS) == 3


def test_a_row_that_costs_is_spent_only_on_a_draft_that_repays_it():
    assert best_total(np.array([[0.1, 0.1, 0.1, 0.1]] * 8), 8, COSTS) == 0
    with_a_dear_drafter = StepCosts(COSTS.seconds, drafter_share=1, block_rows=4)
    assert best_total(np.array([[0.9, 0.8, 0.01, 0.0]] * 8), 8, with_a_dear_drafter) == 16


def test_old_confidences_are_scaled_to_the_requests_that_run_now():
    costs = StepCosts(COSTS.seconds, drafter_share=1, block_rows=4)
    assert best_total(np.array([[0.9, 0.8, 0.01, 0.0]]), 16, costs) == 32
