"""Judge a model type in a process of its own, so that the sweep outlives a hang or a hard crash."""

import multiprocessing
from multiprocessing.connection import Connection

from models import Case
from verdicts import CRASHED, NOT_BUILT, PRECISIONS, Verdict, judge

_PATIENCE = 90  # seconds for one step


def judge_apart(case: Case) -> list[Verdict]:
    context = multiprocessing.get_context("fork")  # a fresh interpreter would take longer to start than most types
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_verdicts, args=(case, sender))
    process.start()
    sender.close()
    try:
        return _received(receiver)
    finally:
        process.kill()
        process.join()
        receiver.close()


def _send_verdicts(case: Case, sender: Connection) -> None:
    for step in judge(case):
        sender.send(step)


def _received(receiver: Connection) -> list[Verdict]:
    verdicts: list[Verdict] = []
    if_lost = NOT_BUILT
    while n_missing := len(PRECISIONS) - len(verdicts):
        if not receiver.poll(_PATIENCE):
            return verdicts + [Verdict(if_lost, f"no answer in {_PATIENCE} seconds")] * n_missing
        try:
            step = receiver.recv()
        except EOFError:
            return verdicts + [Verdict(if_lost, "its process died")] * n_missing
        if step is None:
            if_lost = CRASHED
        else:
            verdicts.append(step)
            if_lost = NOT_BUILT
    return verdicts
