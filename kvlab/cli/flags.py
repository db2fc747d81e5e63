"""The flags that several commands share, singly and as the sections of --help."""

from kvlab.cli import parsing
from kvlab.cli.command import REQUIRED, Flag
from kvlab.configs.cache_dtypes import check_cache_dtype
from kvlab.io.text_files import check_encoding

# The model and its tokenizer

MODEL = Flag(
    "--model", str, "A Hub name, or the folder of a checkpoint, a LoRA adapter or a run.", REQUIRED
)
TOKENIZER = Flag(
    "--tokenizer", str, "A tokenizer to replace the model's: a Hub name, folder or tokenizer.json."
)
DTYPE = Flag(
    "--dtype",
    str,
    "float32 or bfloat16. Default: bfloat16 on a device with bf16 units, else float32.",
)
REVISION = Flag("--revision", str, "A branch, tag or commit of a Hub model.")
ADD_BOS_TOKEN = Flag(
    "--add-bos-token/--no-add-bos-token",
    bool,
    "Whether text starts with the BOS token. Default: as the tokenizer does.",
)
WEIGHT_DTYPE = Flag("--weight-dtype", str, "Quantise the weights as they are read: int8 or int4.")
LOADING = [
    TOKENIZER,
    DTYPE,
    WEIGHT_DTYPE,
    REVISION,
    Flag("--base-model", str, "For an adapter: its base, instead of the one that it names."),
    ADD_BOS_TOKEN,
    Flag(
        "--chat-template-arg",
        list[str],
        "A chat template variable, such as enable_thinking=false. Repeatable.",
        parse=parsing.parse_template_arguments,
        metavar="KEY=VALUE",
        argument="chat_template_args",
    ),
    Flag(
        "--plain-sampling",
        bool,
        "Of the model's generation settings, keep only temperature, top-k, top-p, the repetition "
        "penalty and the stop tokens.",
    ),
    Flag("--rope-factors", str, "short or long: fixes LongRoPE's factors. Default: by length."),
]
EXTRAPOLATE = Flag(
    "--extrapolate", bool, "Go past the context that the model states, at a loss of quality.", False
)

# Text, prompts and problems

DATA_HELP = "A text, JSONL, CSV or Parquet file, a folder, a glob or tfds:NAME. Repeatable."
DATA = Flag(
    "--data",
    list[str],
    f"{DATA_HELP} Default: Python's standard library.",
    parse=parsing.one_or_several,
)
TEXT_FIELD = Flag("--text-field", str, "The field of each record that holds the text.", "text")
ENCODING = Flag(
    "--encoding",
    str,
    "The encoding of all text files without a byte-order mark, such as cp1252.",
    "utf-8",
    parse=check_encoding,
)
SPLIT = Flag("--split", str, "The split of a TFDS dataset.")
DATA_DIR = Flag("--data-dir", str, "The folder of prepared TFDS datasets.")
CONTEXT = Flag("--context", int, "Window length in tokens. Default: up to 1,024.")
PROMPTS = [
    Flag("--prompt", list[str], "A prompt. Repeatable."),
    Flag("--prompts", str, "A text file with one prompt per line, or JSONL with a `prompt` field."),
    ENCODING,
]
PROBLEMS = [
    Flag(
        "--data",
        list[str],
        "A file of problems, or generated:scattered-sums. Repeatable.",
        REQUIRED,
    ),
    Flag(
        "--responses",
        str,
        "Use these answers instead of generating: JSONL with a `response` per problem.",
    ),
    Flag("--limit", int, "Use only the first N problems."),
    Flag("--samples", int, "Number of answers sampled for each problem.", 1),
    Flag(
        "--instruction",
        str,
        "Text appended to each question. Default: a request for a boxed answer.",
    ),
    Flag(
        "--prompt-template",
        str,
        "The fields that the model is shown, such as '{question}\\n{expression}'.",
    ),
    Flag("--answer-field", str, "The field that holds the answer."),
    Flag("--options-field", str, "The field that lists the options."),
    Flag("--index-base", int, "Whether answers count the options from 0 or from 1."),
    ENCODING,
]

# Sampling and batching

RAW = Flag("--raw", bool, "Do not apply the chat template.", False)
SEED = Flag("--seed", int, "The random seed.", 0)
SAMPLING = [
    RAW,
    Flag("--temperature", float, "Sampling temperature; 0 is greedy. Default: the model's."),
    Flag("--top-k", int, "Sample from the K most probable tokens."),
    Flag("--top-p", float, "Sample from the most probable tokens whose probabilities sum to P."),
    SEED,
]
MAX_NEW_TOKENS = Flag(
    "--max-new-tokens", int, "Maximum number of tokens to generate per prompt.", 128
)
REPETITION_PENALTY = Flag(
    "--repetition-penalty", float, "Penalty on tokens that already occurred. 1 disables it."
)
BATCH_SIZE = Flag("--batch-size", int, "Number of sequences in a batch.")
ANSWERS_AT_ONCE = BATCH_SIZE.but(help="Number of answers that decode at once.", default=16)
PREFILL_CHUNK = Flag(
    "--prefill-chunk", int, "Prefill prompts in chunks of this many tokens, to save memory."
)

# The KV cache

CACHE_DTYPE = Flag(
    "--cache-dtype",
    str,
    "Store the KV cache as int8, k8v4, int4, lean4, lean3, bfloat16, or a format from a --plugin. "
    "Default: the model's dtype.",
    parse=check_cache_dtype,
)
POLICY = Flag(
    "--policy",
    str,
    "KV cache eviction policy: full (no eviction), streaming, h2o, snapkv, rkv, tova, keydiff, "
    "expected-attention, random, kvzip, kvzap, learned, dynts, or one from a --plugin. speculative "
    "and retrieval keep the full cache too. Settings may follow the name, as in "
    "snapkv:pool=7,interval=4.",
    "full",
)
BUDGET = Flag(
    "--budget",
    str,
    "KV cache budget: the most tokens that a decode step attends to. Below 1, that share of the "
    "prompt, the document or the perplexity window.",
    parse=parsing.parse_budget,
    metavar="NUMBER",
)
ANSWER_MARKER = Flag(
    "--answer-marker", str, "The text that separates the thinking from the answer."
)
POLICY_SETTINGS = [
    Flag("--sinks", int, "Number of initial tokens (attention sinks) never evicted."),
    Flag("--window", int, "Number of most recent tokens never evicted."),
    Flag(
        "--by-slot",
        bool,
        "For streaming: assign positions by place in the cache, not in the text.",
        False,
    ),
    Flag("--beyond-prompt", bool, "Add each prompt's length to the budget.", False),
    Flag(
        "--keep-prompt/--no-keep-prompt",
        bool,
        "Never evict the prompt. Default: dynts keeps it, and so do the policies compared with it.",
    ),
    Flag(
        "--allocation",
        str,
        "How the budget is divided: uniform, or a capacity for each layer or KV head (layer, "
        "head). Default: the policy's own.",
    ),
    Flag(
        "--predictor", str, "A folder or hub name from train-policy, or from train-dynts for dynts."
    ),
    Flag(
        "--keep-share", float, "For dynts: the fraction of thinking tokens kept at each eviction."
    ),
    ANSWER_MARKER,
]
CACHE = [POLICY, BUDGET, *POLICY_SETTINGS, CACHE_DTYPE]

# Expert offloading

EXPERT_SLOTS = Flag(
    "--expert-slots",
    int,
    "Offload experts to host memory, and cache this many per layer on the device.",
)
ROUTE_PREDICTOR = Flag("--route-predictor", str, "The route predictor's folder, from train-routes.")
EXPERT_DTYPE = Flag("--expert-dtype", str, "int8 stores and copies offloaded experts in 8 bits.")
OFFLOADING = [
    EXPERT_SLOTS,
    Flag(
        "--expert-policy",
        str,
        "How offloaded experts are cached and prefetched: lru, history, prefetch-all, "
        "early-router or expertflow. hybrid and expertflow-hybrid also run some on the host. "
        "Default: early-router for batches below 4, else lru.",
    ),
    ROUTE_PREDICTOR,
    EXPERT_DTYPE,
]

# Training

SETTINGS = Flag(
    "--set",
    list[str],
    "Override a config setting. Repeatable.",
    metavar="KEY=VALUE",
    argument="settings",
)
LEARNING_RATE = Flag("--learning-rate", float, "AdamW's learning rate.")
EPOCHS = Flag("--epochs", int, "Number of training passes over the labels.")
ACCEPT_NEW_TOKENS = Flag(
    "--accept-new-tokens",
    bool,
    "Resume a run from an older kvlab, though its data now gives corrected tokens.",
    False,
)

# Devices

MESH = Flag(
    "--mesh",
    str,
    "Device mesh, as sizes of the axes data, fsdp, expert, context and tensor. For example: "
    "data=2,fsdp=4.",
)
HOSTS = [
    Flag(
        "--coordinator",
        str,
        "HOST:PORT of process 0 in a multi-host job. Not needed on Cloud TPU or Slurm.",
    ),
    Flag("--num-processes", int, "With --coordinator: the number of processes."),
    Flag("--process-id", int, "With --coordinator: this process's index, from 0."),
]
DEVICES = [MESH, *HOSTS]
