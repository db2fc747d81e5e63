"""`reasoning`: measures pass@1 on problems with known answers, across eviction policies."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvlab.checkpoints.run_folder import RunFolder
from kvlab.configs import io
from kvlab.configs.cache_dtypes import cache_dtype_identity
from kvlab.configs.fields import check_counts
from kvlab.errors import KvlabError
from kvlab.eval.reasoning_report import write_report
from kvlab.eval.reasoning_results import Reasoning, Score, wilson_interval
from kvlab.inference.answering import Answer, Answerer, first_day, model_identity
from kvlab.inference.engine import Engine
from kvlab.inference.sampling import Sampling
from kvlab.io import files
from kvlab.model.decoder import Decoder
from kvlab.model.weights import checksums, named_arrays
from kvlab.offload.policies import ExpertPolicy
from kvlab.offload.pool import Traffic
from kvlab.offload.predictor import RoutePredictor
from kvlab.parallel import hosts
from kvlab.parallel.mesh import MeshLike
from kvlab.problems import Problem
from kvlab.problems.grading import grade_responses
from kvlab.problems.layouts import BY_NAMES, Layout
from kvlab.problems.reading import read_responses, read_sets, sources_in
from kvlab.report.provenance import Provenance, name_of_model
from kvlab.retention import Policy
from kvlab.retention.by_name import describe, former_identity, label, on_equal_terms

_POLICY_FORMAT_VERSION = 1


def reasoning(
    model: Decoder | str | Path | None,
    data: str | Path | Sequence[str | Path],
    *,
    policy: Policy | Sequence[Policy | None] | None = None,
    cache_dtype: str | None = None,
    responses: str | Path | None = None,
    limit: int | None = None,
    samples: int = 1,
    max_new_tokens: int = 1024,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    instruction: str | None = None,
    prompt_template: str | None = None,
    answer_field: str | None = None,
    options_field: str | None = None,
    index_base: int | None = None,
    encoding: str = "utf-8",
    extrapolate: bool = False,
    raw: bool = False,
    prefill_chunk: int | None = None,
    seed: int = 0,
    batch_size: int = 16,
    expert_slots: int | None = None,
    expert_policy: str | ExpertPolicy | None = None,
    route_predictor: RoutePredictor | str | Path | None = None,
    mesh: MeshLike | None = None,
    out: str | Path | None = None,
    model_name: str | None = None,
    progress: bool = True,
) -> Reasoning:
    """Generates answers to problems and grades them. Calling it again resumes the evaluation.

    Stored answers are graded again, and keep their measured speeds. An answer whose prompt has
    changed moves to an .outdated file, and is generated anew. The intervals are over problems, so
    they are conservative with several `samples`.

    Args:
        data: JSONL, JSON, CSV or Parquet files, or "generated:scattered-sums", each scored apart.
        policy: An eviction policy, or several to sweep. None keeps the full KV cache. Each is
            compared with the first, problem by problem.
        cache_dtype: Quantises the KV cache under every policy. Each dtype has its own answers.
        responses: A JSONL file with a `response` for each row of each file, in order, to grade
            without a model.
        limit: Uses only this many rows from the start of each file.
        samples: The number of answers sampled for each problem.
        instruction: Text appended to each question. By default it asks for a boxed answer.
        prompt_template: The fields that the model is shown, such as "{question} {expression}".
            Options follow, unless it places them. Double a brace that is text.
        answer_field, options_field: The fields of the gold answer and of a list of options, if
            their names are not the usual ones.
        index_base: Whether answers count the options from 0 or 1, if the file does not show it. By
            default the fields' names decide where they can: from 0 for `answer_index` or `ending0`,
            and from 1 beside `option1`.
        encoding: Of the files of problems and responses, unless they have a byte-order mark.
        out: The output folder. By default, one under runs/ named by a hash of model and settings.
        model_name: What the report calls a model that is already loaded.
        Others: As for `generate`.
    """
    check_counts(limit=limit, samples=samples, batch_size=batch_size, max_new_tokens=max_new_tokens)
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    layout = Layout(prompt_template, answer_field, options_field, index_base, encoding)
    sources = sources_in(data)
    policies = on_equal_terms(policy if isinstance(policy, Sequence) else [policy])
    if (model is None) == (responses is None) or not policies:
        raise KvlabError("Give --data, and either a --model or --responses to grade.")
    names = _distinct_names(sources)
    if responses is not None:
        if policies != [None] or samples > 1 or cache_dtype:
            raise KvlabError(
                "--responses grades one given answer to each row. Leave out --policy, --samples "
                "and --cache-dtype."
            )
        # Of a single file, only the rows up to the limit need be valid.
        sets = read_sets(sources, "test", limit, seed, instruction, layout, len(sources) > 1)
        given = zip(names, sets, read_responses(responses, sets, limit, encoding), strict=True)
        scores = [_grade(name, x.problems, texts, progress) for name, x, texts in given]
        return Reasoning(scores[0].accuracy, scores[0].problems, scores, None)
    assert model is not None
    out = out and files.as_path(out)
    sets = read_sets(sources, "test", limit, seed, instruction, layout)
    engine = Engine.of(
        model,
        cache_dtype=cache_dtype,
        batch_size=batch_size,
        prefill_chunk=prefill_chunk,
        extrapolate=extrapolate,
        expert_slots=expert_slots,
        expert_policy=expert_policy,
        route_predictor=route_predictor,
        mesh=mesh,
    )
    answerer = Answerer(engine, sampling, max_new_tokens, samples, raw, progress)
    answerers = [replace(answerer, engine=engine.under(x, cache_dtype)) for x in policies]
    for problem_set in sets:  # all are checked before the first slow run
        prompts = answerer.prompts(problem_set.problems, "Checking prompts")
        for each in answerers:
            each.check(problem_set.problems, prompts)
    decoding = {"max_new_tokens": max_new_tokens, "seed": seed, "prefill_chunk": prefill_chunk}
    decoding |= answerer.sampling_choices()
    identity = {"task": "reasoning", "raw": raw, **model_identity(engine.model), **decoding}
    folder = RunFolder(out or f"runs/reasoning-{files.digest(identity)}", identity, {})
    scores, traffic, ending = [], list[Traffic](), _file_ending(engine, cache_dtype, expert_slots)
    with folder.claim(), first_day(folder.path):
        for name, (source, problems, _, digest) in zip(names, sets, strict=True):
            prompts = answerer.prompts(problems)  # again, since templates now see the folder's date
            place = folder.path / f"{Path(source).name.replace(':', '-')}-{digest}"
            first = len(scores)
            for chosen, each in zip(policies, answerers, strict=True):
                answers = each.answer(problems, prompts, _answers_file(place, chosen, ending))
                traffic += [Traffic(**x["batch_experts"]) for x in answers if "batch_experts" in x]
                score = _summarise(name, problems, chosen, answers)
                scores.append(
                    replace(score, label=label(chosen, policies), cache_dtype=cache_dtype)
                )
            scores[first + 1 :] = [x.against(scores[first]) for x in scores[first + 1 :]]
        report, experts = folder.path / "report.html", engine.experts and Traffic.total(traffic)
        result = Reasoning(scores[0].accuracy, scores[0].problems, scores, report, experts)
        if hosts.is_first():
            settings: dict[str, Any] = {
                "dtype": engine.model.dtype,
                "limit": limit,
                "samples": samples,
            }
            settings |= engine.model.rounding_settings() | io.given(decoding)
            settings |= io.given({"cache_dtype": cache_dtype, "extrapolate": extrapolate or None})
            settings |= io.given({"expert_slots": expert_slots})
            settings |= {"raw": raw, "instruction": instruction}
            settings |= {key: x for key, x in vars(layout).items() if x != getattr(BY_NAMES, key)}
            named = name_of_model(model_name or model, identity["model"])
            provenance = Provenance(named, ", ".join(map(str, sources)), settings)
            write_report(result, engine.model.require_tokenizer(), provenance)
    return result


def _file_ending(engine: Engine, cache_dtype: str | None, expert_slots: int | None) -> str:
    """Names the settings by which files of answers may differ within one run folder."""
    ending = f"-{cache_dtype_identity(cache_dtype)}" if cache_dtype else ""
    ending += "-extrapolated" if engine.extrapolate else ""
    if experts := engine.experts:  # they change no answer, but the stored speed and traffic
        experts.rows_at_once(engine.batch_size or 1)  # which settles the default expert policy
        weights = experts.predictor and checksums(named_arrays(experts.predictor))
        ending += f"-experts-{files.digest([expert_slots, repr(experts.pool.policy), weights])}"
    return f"{ending}.jsonl"


def _answers_file(folder: Path, policy: Policy | None, ending: str) -> Path:
    """Returns the file for a policy's answers, and records what the hash in its name stands for.

    A file that an earlier release began keeps the name that it was given then.
    """
    if policy is None:
        return folder / f"full{ending}"
    identities = former_identity(policy), policy.identity()
    former, current = (f"{policy.name}-{policy.budget}-{files.digest(x)}" for x in identities)
    stem = former if files.is_file(folder / f"{former}{ending}") else current
    if hosts.is_first():
        record = folder.parent / "policies" / f"{stem}.json"
        files.write_versioned(record, describe(policy), _POLICY_FORMAT_VERSION)
    return folder / f"{stem}{ending}"


def _distinct_names(sources: Sequence[str | Path]) -> list[str]:
    """Names each file by the fewest last parts of its path that tell the files apart."""
    parts = [Path(x).relative_to(Path(x).anchor).parts for x in sources]
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(x[-depth:]) for x in parts])) == len(set(parts)):
            return names
    return [*map(str, sources)]


def _score(name: str, problems: list[Problem], correct: list[bool], **rest: Any) -> Score:
    scored = sum(problem.gold is not None for problem in problems)
    samples = len(correct) // scored  # which follow each other
    by_problem = (correct[n : n + samples] for n in range(0, len(correct), samples))
    return Score(
        data=name,
        accuracy=statistics.fmean(correct),
        interval=wilson_interval(correct, scored),
        by_problem=tuple(map(statistics.fmean, by_problem)),
        problems=scored,
        without_gold=len(problems) - scored,
        **rest,
    )


def _grade(name: str, problems: list[Problem], responses: list[str], progress: bool) -> Score:
    """Scores responses that were supplied, rather than generated."""
    correct = list(grade_responses(problems, responses, progress).values())
    return _score(name, problems, correct, policy="given", label="given", budget=None)


def _largest(answers: list[Answer], key: str) -> int | None:
    """Returns the answers' largest value of `key`, or None if some were stored without one."""
    values = [answer.get(key) for answer in answers]
    return None if None in values else max(filter(None, values), default=0)


def _summarise(
    name: str, problems: list[Problem], policy: Policy | None, answers: list[Answer]
) -> Score:
    """Returns the accuracy, peak cache length and throughput of one policy's answers."""
    timed = [answer for answer in answers if answer["batch_tokens_per_s"]]
    decoded = [len(answer["tokens"]) - 1 for answer in timed]
    seconds = sum(n / x["batch_tokens_per_s"] for n, x in zip(decoded, timed, strict=True))
    return _score(
        name,
        problems,
        [answer["correct"] for answer in answers],
        **describe(policy),
        unfinished=sum(answer["finish_reason"] != "stop" for answer in answers),
        out_of_context=sum(answer["finish_reason"] == "context" for answer in answers),
        answers_evicted=sum(answer["answer_evicted"] for answer in answers),
        peak_cache_tokens=max(answer["batch_peak_cache_tokens"] for answer in answers),
        cache_bytes=_largest(answers, "cache_bytes"),
        peak_cache_bytes=_largest(answers, "peak_cache_bytes"),
        host_cache_bytes=_largest(answers, "host_cache_bytes") or 0,
        decode_tokens_per_s=sum(decoded) / seconds if seconds else None,
        example=(policy, answers[0]),
    )
