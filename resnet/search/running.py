"""The search's loop: it tries passes while they fit the time, and keeps the best model so far in the folder."""

import dataclasses
import functools
import time

import numpy as np

from resnet.common.base import console
from resnet.common.base.errors import Stopped, UserError, did_you_mean
from resnet.common.base.waiting import StopRequest
from resnet.evaluation import operating, scoring
from resnet.features import cache as feature_cache
from resnet.search import candidates, expectation, finishing, leaderboard, planning, saving
from resnet.search import record as records
from resnet.search.candidates import HeadChoice, Pass
from resnet.search.clock import Clock, TooSlowError
from resnet.search.costs import Costs
from resnet.search.estimates import Estimates, costs_of
from resnet.search.fine_tuning import choice, cross_fitting
from resnet.search.fine_tuning.cross_fitting import CrossFitting
from resnet.search.fine_tuning.pace import Pace
from resnet.search.machine_speed import Slowdown
from resnet.search.record import SearchRecord, Trial
from resnet.search.trials import Candidate, TrialRunner
from resnet.settings import model_folder
from resnet.settings.params import SCHEMA, Given
from resnet.startup import summary
from resnet.startup.context import Context, Outcome

_GOOD_ENOUGH = 0.995  # Out-of-fold accuracy or R², beyond which no gain could be told from wrong labels.
_SECONDS_BEFORE_JUDGING_A_PASS = 2.0
_SECONDS_OF_PROBATION = 5.0  # Until then a pass is given up for any overrun, since little is lost.
_OVERRUN_ALLOWED = 0.06  # As a share of the limit, before a pass is given up later.


def _problem(context: Context, given: Given) -> str:
    """Returns a text that changes with whatever would make earlier trials incomparable."""
    fixed = SCHEMA.within(given.values, *model_folder.LASTING)
    fixed.pop("data_dir", None)
    fixed.pop("slice_column", None)
    fixed = {name: value for name, value in sorted(fixed.items()) if value is not None}
    return ascii((context.data.split("train").identity, context.params.class_names, fixed))


def _require_metric(context: Context) -> None:
    metric = context.params.early_stopping_metric
    task = context.params.task
    known = [*task.eval_metrics(), *scoring.metric_names(task), *context.job.metrics]
    if metric not in known:
        hint = did_you_mean(metric, known)
        raise UserError(f"early_stopping_metric must be one of {', '.join(known)}, not {metric!r}.{hint}")


class _Search:
    def __init__(self, context: Context, given: Given, runner: TrialRunner, costs: Costs, clock: Clock) -> None:
        self._context = context
        self._given = given
        self._runner = runner
        self._costs = costs
        self._clock = clock
        self._model_dir = context.params.model_dir
        self._ladder = candidates.ladder(given.values)
        self._record = SearchRecord(clock.limit, _problem(context, given), context.params.early_stopping_metric)
        self._leader: Candidate | None = None
        self._estimates = Estimates(runner, costs, context.params.max_latency_ms)
        self._why_none: UserError | None = None
        self.stop_request = StopRequest()

    def _write_record(self) -> None:
        self._record.seconds_spent = self._clock.spent
        records.write(self._model_dir, self._record)

    def _stop_if_asked(self, *_: int) -> None:
        if self.stop_request.signal_number:
            self._write_record()
            raise Stopped(self.stop_request.signal_number, "Stopped with nothing lost. The same command resumes.")

    def _reserve(self, one_pass: Pass) -> float:
        """Returns the time to finish, whether this pass wins or the leader stays."""
        passes = {one_pass, self._leader.features} if self._leader else {one_pass}
        return max(map(self._estimates.seconds_to_finish, passes))

    def _choose(self) -> Pass | None:
        """Returns the next pass, or None to end. Raises UserError if there is no model and nothing to try."""
        if self._leader and self._leader.out_of_fold.metrics.get(self._runner.task.quality_metric, 0) >= _GOOD_ENOUGH:
            return None
        ladder = [one_pass for one_pass in self._ladder if self._estimates.is_fast_enough(one_pass)]
        if self._leader is None:
            ladder = [one_pass for one_pass in ladder if one_pass not in self._record.passes]
        if not ladder and self._leader is None:
            raise self._why_none or UserError(
                f"No model is fast enough for max_latency_ms={self._context.params.max_latency_ms:g} on this machine. "
                "Raise it, or lower --image_size."
            )

        @functools.cache
        def seconds_to_try(one_pass: Pass) -> float:
            return self._estimates.seconds_to_try(one_pass) if self._estimates.is_fast_enough(one_pass) else np.inf

        frozen_pass = planning.next_pass(
            ladder=ladder,
            given=self._given.values,
            tried=self._record.passes,
            leader=self._leader.features.frozen if self._leader else None,
            left=self._clock.left,
            trying=seconds_to_try,
            finishing=functools.cache(self._estimates.seconds_to_finish),
        )
        return frozen_pass or self._choose_fine_tuning()

    def _choose_fine_tuning(self) -> Pass | None:
        if self._leader is None or not cross_fitting.is_possible(self._runner, self._leader):
            return None

        @functools.cache
        def seconds_to_try(one_pass: Pass) -> float:
            """A teacher may be as slow as it likes."""
            return (
                self._estimates.seconds_to_try(one_pass)
                if not one_pass.epochs or self._estimates.is_fast_enough(one_pass)
                else np.inf
            )

        return choice.next_pass(
            ranked=leaderboard.ranked(self._record.trials, self._record.metric),
            given=self._given.values,
            tried=self._record.passes,
            left=self._clock.left,
            trying=seconds_to_try,
            finishing=functools.cache(self._estimates.seconds_to_finish),
        )

    def _timed_features(self, one_pass: Pass, may_give_up: bool) -> np.ndarray:
        """Returns the training images' features, and learns their cost. The first batch, which builds, is not timed."""
        after_features = self._reserve(one_pass) + self._costs.of_head(one_pass, self._runner.first_head(one_pass))
        first: list[tuple[float, int]] = []

        def after_batch(done: int, total: int) -> None:
            self._stop_if_asked()
            if not first:
                first.append((time.monotonic(), done))
            started, untimed = first[0]
            seconds = time.monotonic() - started
            if seconds < _SECONDS_BEFORE_JUDGING_A_PASS:
                return
            per_image = seconds / (done - untimed)
            self._costs.learn(one_pass, per_image)
            overrun = (total - done) * per_image + after_features - self._clock.left
            allowed = 0 if seconds < _SECONDS_OF_PROBATION else _OVERRUN_ALLOWED * self._clock.limit
            if may_give_up and done < total and overrun > allowed:
                raise TooSlowError

        return self._runner.features(one_pass, self._runner.training, after_batch)

    def _add_trial(self, candidate: Candidate, seconds: float) -> None:
        record = self._record
        trial = Trial(
            features=candidate.features,
            head=candidate.head.name,
            metrics=candidate.out_of_fold.metrics,
            seconds=seconds,
            megabytes=sum(array.nbytes for array in candidate.arrays.values()) / 1e6,
            latency_ms=self._estimates.latencies[candidate.features.frozen],
        )
        record.trials.append(trial)
        score = f"{trial.metrics[record.metric]:.4f}" if record.metric in trial.metrics else "not defined"
        console.info(f"  {trial.head}: out-of-fold {record.metric} {score}, loss {trial.metrics['loss']:.4f}")
        if leaderboard.best(record) is trial:
            self._leader = candidate

    def _save_leader(self) -> None:
        record = self._record
        best = record.trials.index(leaderboard.best(record))
        if self._leader is None or self._runner.groups is None or record.saved == best:
            return
        record.saved = None  # Until the folder is whole again.
        self._write_record()
        saving.save(self._context, self._leader, self._runner.groups)
        record.saved = best
        record.expected = expectation.describe(self._leader.out_of_fold, self._costs.held_out_images)

    def _has_weights(self, one_pass: Pass) -> bool:
        """Fetches the pass's weights, and returns whether it could."""
        try:
            self._runner.weights(one_pass)
        except UserError as error:
            self._why_none = error
            self._ladder = [other for other in self._ladder if other.weights != one_pass.weights]
            console.warning(f"{error} The search goes on without these weights.")
            return False
        return True

    def _can_be_tried(self, one_pass: Pass) -> bool:
        """Fetches the pass's weights and measures its latency. Returns whether it may go on."""
        if not self._has_weights(one_pass):
            return False
        if one_pass.frozen not in self._estimates.latencies:
            self._estimates.latencies[one_pass.frozen] = self._runner.latency_ms(one_pass)
        if not self._estimates.is_fast_enough(one_pass):
            latency = self._estimates.latencies[one_pass.frozen]
            console.info(f"  It takes {latency:.0f} ms an image, too near to max_latency_ms.")
        return self._estimates.is_fast_enough(one_pass)

    def _try_heads(self, one_pass: Pass, heads: list[HeadChoice], may_give_up: bool) -> None:
        started = time.monotonic()
        features = self._timed_features(one_pass, may_give_up)
        feature_seconds = time.monotonic() - started
        reserve = self._reserve(one_pass)
        for head in heads:
            if head is not heads[0] and self._costs.of_head(one_pass, head) + reserve > self._clock.left:
                continue
            started = time.monotonic()
            candidate = self._runner.fit(one_pass, head, features)
            self._add_trial(candidate, feature_seconds + time.monotonic() - started)

    def _cross_fitting(self, one_pass: Pass, head: HeadChoice) -> CrossFitting:
        reserve = self._reserve(one_pass) - _OVERRUN_ALLOWED * self._clock.limit
        steps = self._record.training_steps
        pace = Pace(one_pass, self._costs, steps, self._write_record, lambda: self._clock.left - reserve)
        problem = self._record.problem
        return CrossFitting(
            self._context, self._runner, problem, one_pass, head, pace, self.stop_request, self._stop_if_asked
        )

    def _has_a_better_teacher(self, one_pass: Pass) -> bool:
        teacher = one_pass.teacher
        if teacher is None or not self._has_weights(teacher):
            return False
        features = self._timed_features(teacher, may_give_up=False)
        fitted = self._runner.fit(teacher, self._runner.first_head(teacher), features)
        return cross_fitting.is_better_teacher(fitted, self._record.trials)

    def _try_fine_tuning(self, one_pass: Pass) -> None:
        assert self._leader is not None, "a frozen pass comes first"
        started = time.monotonic()
        if not self._has_a_better_teacher(one_pass):
            one_pass = self._record.passes[-1] = dataclasses.replace(one_pass, teacher=None)
        fitting = self._cross_fitting(one_pass, self._runner.first_head(one_pass))
        if not fitting.is_promising(self._leader, self._record.metric):
            console.info("  Fine-tuning does not help here, so it ends.")
            return
        self._add_trial(fitting.candidate(), time.monotonic() - started)

    def _try(self, one_pass: Pass, heads: list[HeadChoice], may_give_up: bool) -> None:
        console.info(f"{self._clock.spent:.0f} s: trying {one_pass.describe()}")
        if not self._can_be_tried(one_pass):
            return
        try:
            if one_pass.epochs:
                self._try_fine_tuning(one_pass)
            else:
                self._try_heads(one_pass, heads, may_give_up)
        except TooSlowError:
            console.info("  It is slower than planned, and would not end in time. Its features so far are kept.")
            return
        self._save_leader()

    def _run_pass(self, one_pass: Pass, heads: list[HeadChoice] | None = None, may_give_up: bool = True) -> None:
        """The decision is stored first, so that a killed search makes the same pass."""
        if not self._record.is_pass_open:
            self._record.passes.append(one_pass)
            self._record.training_steps = {}
        self._record.is_pass_open = True
        self._record.trials = [trial for trial in self._record.trials if trial.features != one_pass]
        self._write_record()
        has_fallback = self._leader is not None or one_pass != self._ladder[0]
        self._try(one_pass, heads or self._costs.heads(one_pass), may_give_up and has_fallback)
        self._record.is_pass_open = False
        self._write_record()
        if self._leader:
            cross_fitting.remove_all_but(self._model_dir, self._record.problem, self._leader.features)
        leaderboard.write(self._model_dir, self._record)
        self._stop_if_asked()

    def _fit_leader_again(self) -> None:
        """Brings a stored search's leader back into memory, with the groups that its first trial found."""
        runner = self._runner
        first = self._record.trials[0].features
        best = leaderboard.best(self._record)
        head = candidates.head_named(best.head)
        runner.find_groups(runner.features(first, runner.training, self._stop_if_asked))
        if best.features.epochs:
            self._leader = self._cross_fitting(best.features, head).candidate()
        else:
            features = runner.features(best.features, runner.training, self._stop_if_asked)
            self._leader = runner.fit(best.features, head, features)
        self._save_leader()

    def _go_on_from(self, stored: SearchRecord) -> bool:
        """Takes over an earlier command's work. Returns whether there is time to try more."""
        has_more_time = not stored.has_ended or self._clock.limit > stored.time_limit
        if stored.problem == self._record.problem:
            if not stored.has_ended and stored.time_limit == self._clock.limit:
                self._clock.count(stored.seconds_spent)
            limit = self._clock.limit if has_more_time else stored.time_limit
            self._record = dataclasses.replace(stored, time_limit=limit, has_ended=not has_more_time)
            if stored.is_pass_open:
                self._record.trials = [trial for trial in stored.trials if trial.features != stored.passes[-1]]
            if self._record.trials:
                self._fit_leader_again()
            if stored.is_pass_open:
                self._run_pass(stored.passes[-1], may_give_up=False)
            return has_more_time
        frozen = [trial for trial in leaderboard.ranked(stored.trials, stored.metric) if not trial.features.epochs]
        best = frozen[0] if frozen else None
        is_allowed = best and candidates.within(best.features, self._given.values) == best.features
        if best is None or not is_allowed or best.features.weights not in {rung.weights for rung in self._ladder}:
            return True
        if leaderboard.best(stored).features.epochs:  # No features of that model serve for other data.
            has_more_time = True
        if self._context.params.max_latency_ms is None:
            self._estimates.latencies[best.features] = best.latency_ms
        console.info("The data or the settings have changed. The best frozen model of before is fitted first.")
        heads = [head for head in self._costs.heads(best.features) if has_more_time or head.name == best.head]
        self._run_pass(best.features, heads)
        return has_more_time or self._leader is None

    def run(self) -> Outcome:
        stored = records.read(self._model_dir)
        has_more_time = self._go_on_from(stored) if stored else True
        while has_more_time and (one_pass := self._choose()):
            self._run_pass(one_pass)
        assert self._leader is not None, "_choose raises while there is no model"
        self._record.has_ended = True
        self._write_record()
        winner = self._leader
        console.titled(
            [("Chosen", f"{winner.features.describe()}, {winner.head.name}"), ("Expect", self._record.expected)]
        )
        return finishing.finish(self._context, winner, self._runner, self._stop_if_asked)


def run(context: Context, given: Given, clock: Clock, slowdown: Slowdown) -> Outcome:
    """Returns the outcome of a search that has started."""
    if context.params.has_fake_data:
        raise UserError("Fake data has nothing to learn. Give your images as --data_dir, or drop --time_limit.")
    if not context.engine.devices.is_one_process:
        raise UserError("The search runs on one host. Give a recipe, whose schedule is then fitted to time_limit.")
    _require_metric(context)
    operating.before_training(context, needs_validation=False)
    console.titled(summary.device_and_data_lines(context))
    costs = costs_of(context, slowdown)
    with feature_cache.opened(context.params.feature_cache_mb * 2**20) as cache:
        search = _Search(context, given, TrialRunner(context, given, cache, costs, clock), costs, clock)
        with search.stop_request:
            return search.run()
