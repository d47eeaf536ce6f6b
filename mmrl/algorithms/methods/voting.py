"""Scores an unlabelled group against its own most common answer, as MM-UPT does."""

from dataclasses import replace

from mmrl.core.group import Completion, Group, is_right
from mmrl.core.task import Task
from mmrl.scoring.scorer import Scorer
from mmrl_rewards import extract_answer


def score_by_vote(group: Group, task: Task, think_opened: bool, scorer: Scorer) -> None:
    """Tries each answer as the label, so that the task's own verifier says which answers are the same.

    An answer that it cannot read has no vote. Where no two agree, every reward is 0.
    """
    for completion in group.completions:
        completion.answer = extract_answer(completion.text, think_opened)
        completion.parsed = bool(completion.answer)
    most, winner = 1, group.completions
    for answer in dict.fromkeys(each.answer for each in group.completions if each.answer):
        fresh = [Completion(each.text, each.length, each.truncated) for each in group.completions]
        trial = replace(group, sample=replace(group.sample, answer=answer), completions=fresh)
        try:
            task.check(trial.sample, trial.context)
        except ValueError:
            continue
        scorer.score([trial], [think_opened])
        if (votes := sum(is_right(each, trial) for each in fresh)) > most:
            most, winner = votes, fresh
    group.completions = winner
