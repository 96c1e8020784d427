"""Asks the sources how much log they keep for the pipeline, for callers that must neither fail nor hang."""

import time
from collections.abc import Mapping
from threading import Thread

from lakeflow_cdc.model.error_policy import cause_of
from lakeflow_cdc.sources.protocol import ChangeSource

ANSWER_SECONDS = 2.0


def ask_retained(sources: Mapping[str, ChangeSource]) -> dict[str, int | str]:
    """Return each source's retained bytes, or why they are unknown. A source that retains no log is left out."""
    answers: dict[str, int | str | None] = dict.fromkeys(sources, f"It did not answer within {ANSWER_SECONDS:.0f} s.")

    def ask(name: str) -> None:
        try:
            answers[name] = sources[name].retained_log_bytes()
        except Exception as error:
            answers[name] = cause_of(error)

    threads = [Thread(target=ask, args=[name], daemon=True) for name in sources]
    deadline = time.monotonic() + ANSWER_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())
    return {name: answer for name, answer in answers.items() if answer is not None}
