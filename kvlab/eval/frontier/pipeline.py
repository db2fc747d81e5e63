"""`frontier`: checks its arguments, reads the text, and plans which points to score."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import jax

from kvlab.checkpoints.store import check_location
from kvlab.compression.pipeline import saved_stage
from kvlab.configs import io
from kvlab.configs.fields import check_count, check_counts, check_seed
from kvlab.data.sources import Locations, find_source
from kvlab.errors import KvlabError
from kvlab.eval.facts import documents_with_facts
from kvlab.eval.frontier import texts
from kvlab.eval.frontier.folder import FrontierFolder
from kvlab.eval.frontier.measuring import Bench, Tasks
from kvlab.eval.frontier.methods import Method, default_methods, parse_methods
from kvlab.eval.frontier.results import Frontier
from kvlab.eval.frontier.solving import Solver
from kvlab.eval.frontier.sweep import Plan, sweep
from kvlab.eval.windows import check_window, default_context
from kvlab.inference.answering import model_identity
from kvlab.inference.engine import Engine
from kvlab.io import files
from kvlab.model.cache_spec import CacheSpec, require_softmax
from kvlab.model.decoder import Decoder
from kvlab.parallel.mesh import MeshLike
from kvlab.report.provenance import Provenance, name_of_model
from kvlab.retention import Learned

_DEFAULT_TOKENS = 6144
_RATIOS, _RATIOS_FOR_GIVEN_METHODS = (4, 16, 32, 100), (2, 4, 8, 16)


def frontier(
    model: Decoder | str | Path,
    data: Locations | None = None,
    *,
    out: str | Path,
    methods: str | Sequence[str] | None = None,
    ratios: Sequence[float] | None = None,
    context: int | None = None,
    max_tokens: int | None = None,
    questions: int = 48,
    extrapolate: bool = False,
    calibration_data: Locations | None = None,
    predictor: str | Path | None = None,
    recall: str | None = None,
    problems: str | Path | None = None,
    samples: int = 32,
    max_new_tokens: int = 512,
    speed: bool = True,
    batch_size: int = 16,
    text_field: str = "text",
    encoding: str = "utf-8",
    seed: int = 0,
    mesh: MeshLike | None = None,
    model_name: str | None = None,
    extra_flags: Sequence[str] = (),
    on_report: Callable[[Frontier], None] | None = None,
    progress: bool = True,
) -> Frontier:
    """Scores methods at equal KV cache bytes. The same `out` resumes, and takes further points.

    A method that cannot reach a ratio is listed as skipped, with the reason. Under a float32 model,
    a method without a cache dtype stores bfloat16, so that a token costs what it does on an
    accelerator.

    Args:
        data: Text to score, in full windows. Several locations give an equal part each. By
            default, prose, code and maths that need no download.
        methods: Each joins a conversion, a policy and a cache dtype, or some of them, with "+", as
            in "learned+int8" or "mla:cache_ratio=0.3+h2o:window=16". "h2o@16" is scored at that
            ratio alone. By default, the few that can win at each ratio. `lrkv-values` cannot halve
            the cache, so beside a policy it must state its `cache_ratio`. To compare a policy's
            scores with those of `learned` or `kvzip`, give it `allocation=head` too.
        ratios: How many times smaller than the full cache in bfloat16 to make each method. By
            default those after an @, or else 2, 4, 8 and 16. Without `methods`: 4, 16, 32 and 100.
        context: Tokens in a window. By default 1,024, or what the model is made for if less.
        max_tokens: About how many to score. By default 6,144, or a window of each text if more.
        questions: How many facts to hide in the text and ask for, rounded up to whole documents.
        extrapolate: Goes past the context that the model states, in windows and in tasks.
        calibration_data: Other text, for scorers and for a quarter of the conversions' calibration.
            The model samples the rest, and by default all.
        predictor: A scorer's folder or hub name, which saves training one for the original.
        recall: A task of `kvlab.recall`, to test each point on at the length `context`. A kept
            prompt cannot be compressed, so give DynTS `keep_prompt=false`.
        problems: A file of problems, as for `kvlab.reasoning`, to test each point on.
        samples: How many examples of `recall`, and how many of the `problems`.
        speed: Whether to time decoding.
        model_name: The hub name or folder of a model that is already loaded, for the points'
            flags. Without it, a copy is saved in `out`.
        extra_flags: Added to each point's flags, such as `["--plugin", "my_policy.py"]`.
        on_report: Called with the points so far, about once a minute while more are to come.
        out: A local folder for the report, the points, and any scorers and converted models.
        max_new_tokens: The most tokens in an answer to one of the `problems`.
        batch_size: How many windows decode at once.
        seed: Seeds whatever is sampled or fitted.
        Others: As for `perplexity`.
    """
    check_seed(seed)
    check_counts(2, context=context, max_tokens=max_tokens)
    check_count("samples", samples)
    check_count("max_new_tokens", max_new_tokens)
    check_count("batch_size", batch_size)
    check_count("questions", questions, least=0)
    parsed = None if methods is None else parse_methods(methods)
    usual = _RATIOS_FOR_GIVEN_METHODS if parsed else _RATIOS
    stated = [x.ratio for x in parsed or () if x.ratio]
    ratios = _checked_ratios(stated or usual if ratios is None else ratios)
    reading = {"text_field": text_field, "encoding": encoding}
    config = io.from_dict({"data": reading | {"split": "test"}}).data
    sources, calibration = texts.find_sources(data, config), None
    if calibration_data is not None:
        calibration = find_source(calibration_data, replace(config, split="train"))
        texts.check_held_out(sources, calibration)
    check_location(out := files.local_path(out, "The folder of a frontier"))
    if not isinstance(extra_flags, list | tuple):
        raise KvlabError(f"`extra_flags` is a list of words, such as {str(extra_flags).split()}.")
    if jax.process_count() > 1:
        raise KvlabError("frontier runs on one host. Start it on a single one, with any --mesh.")
    name = None if isinstance(model, Decoder) and not model_name else str(model_name or model)
    engine = Engine.of(model, extrapolate=extrapolate, mesh=mesh)
    model = engine.model
    require_softmax(model)
    context = context or default_context(model)
    model.check_length(context)
    check_window(engine, context)
    max_tokens = max_tokens or max(_DEFAULT_TOKENS, context)
    text = texts.read_text(sources, model.require_tokenizer(), context, max_tokens, out)
    for window in text.windows:
        model.check_inputs(window[None])
    if calibration:
        texts.check_unseen(text, model.require_tokenizer(), calibration)
    if predictor is not None:  # so that a wrong one fails before the first slow step
        engine.under(Learned(budget=context, predictor=predictor), None)
    tasks = Tasks(recall, problems, samples, max_new_tokens, seed, extrapolate, encoding)
    tasks.check(model, context)
    identity = {"task": "frontier", **model_identity(model), "context": context, "seed": seed}
    identity["text"] = texts.hash_of_windows(text.windows)
    identity["calibration_data"] = calibration and texts.hash_of_start(calibration)
    folder, original = FrontierFolder(out, model, text), name or str(out / "models" / "original")
    flags = [*text.flags, "--dtype", model.dtype, *extra_flags, *["--extrapolate"] * extrapolate]
    flags += ["--weight-dtype", model.weight_dtype] if model.weight_dtype else []
    if not text.excerpts:
        flags += ["--text-field", text_field] * (text_field != "text")
        flags += ["--encoding", encoding] * (encoding != "utf-8")
    fitting = calibration_data, reading, predictor, seed, folder.fitted
    solver = Solver(model, original, flags, context, *fitting, progress)
    if calibration and any(method.conversion for method in parsed or ()):
        _ = solver.calibration  # loads the text, and refuses too little
    settings: dict[str, Any] = {"dtype": model.dtype, "context": context, "seed": seed}
    settings["calibration"] = "sampled" + (f" and {calibration.name}" if calibration else "")
    settings |= {"batch_size": batch_size, "questions": questions, "predictor": predictor}
    settings |= model.rounding_settings()
    settings |= vars(tasks) if recall or problems else {}
    scored = ", ".join(source.name for source in text.sources)
    provenance = Provenance(name_of_model(original, model.fingerprint()), scored, settings)
    with folder.claim(identity):
        text.write_excerpts()
        if name is None:
            saved_stage(Path(original), 0, model, lambda: (model, {}))
        documents = documents_with_facts(model.require_tokenizer(), text.windows, questions, seed)
        bench = Bench(model, text, documents, context, batch_size, speed, tasks, folder, progress)
        plan = _plan(parsed, ratios, model)
        return sweep(plan, sorted({*ratios, *stated}), solver, bench, provenance, on_report)


def _checked_ratios(ratios: Sequence[float]) -> list[float]:
    given = list(ratios) if isinstance(ratios, Iterable) else [ratios]
    if not (given and all(isinstance(x, Real) and 1 <= float(x) < math.inf for x in given)):
        raise KvlabError(
            f"--ratios says how many times smaller the cache is, such as 2,4,8, not {ratios!r:.60}."
        )
    return sorted({float(x) for x in given})


def _plan(methods: list[Method] | None, ratios: list[float], model: Decoder) -> Plan:
    if methods is not None:
        own = ((x, [x.ratio] if x.ratio or x.has_one_size else ratios) for x in methods)
        return [(x, ratio) for x, some in own for ratio in some]
    smallest = "lean3"
    try:
        CacheSpec.of(model, None, smallest)
    except KvlabError:  # it caches no values apart from its keys
        smallest = "lean4"
    each = ((x, ratio) for ratio in ratios for x in default_methods(ratio, smallest))
    plan = dict.fromkeys((x, None if x.has_one_size else ratio) for x, ratio in each)
    return sorted(plan, key=lambda x: x[0].needs_scorer)  # a first table need not wait for one
