"""Shows the drafts that the host never sees."""

from collections import defaultdict

from support.engines import play


def drafts_by_anchor(engine, prompts):
    """Plays, copying the request table in the stream's order after each step. Keyed by the tokens before them."""
    table, launch, copies = engine.runner.graph_runners[1].buffers.requests.table, engine.runner.execute_model, []

    def copy(rows):
        copies.extend(
            [part[row].clone() for part in (table.tokens, table.num_tokens, table.num_drafts)] for row in rows
        )

    def launch_and_copy(plan):
        pending = launch(plan)
        engine.runner.backend.run_eagerly(lambda: copy(plan.batch.rows.tolist()))
        return pending

    engine.runner.execute_model = launch_and_copy
    replies = play(engine, prompts)
    engine.runner.backend.synchronize()
    engine.runner.execute_model = launch
    drafts = defaultdict(set)
    for tokens, length, count in copies:
        if count:
            drafts[tuple(tokens[:length].tolist())].add(tuple(tokens[length : length + count].tolist()))
    return replies, dict(drafts)
