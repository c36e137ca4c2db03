"""The flags of llama.cpp's `llama-server`."""

from paceline_cli.flags.foreign.rules import Ignored, Refused, Translated, renamed, table
from paceline_services.protocol.thinking import THINKING_SWITCHES


def _from_hub(flag: str) -> Translated:
    return Translated(lambda name: [f"{flag}={name if ':' in name else name + ':latest'}"])


def _names(names: str) -> list[str]:
    first, *others = (name.strip() for name in names.split(","))
    return [f"--served-model-name={first}", *(f"--served-model-alias={name}" for name in others)]


def _default(option: str, *ignored_values: str) -> Translated:
    def to(value: str) -> list[str] | None:
        try:
            number = int(value) if value.lstrip("-").isdecimal() else float(value)  # JSON would refuse .95
        except ValueError:
            raise ValueError("it must be a number") from None
        return None if value in ignored_values else [f"--override-generation-config.{option}={number}"]

    return Translated(to)


def _thinking(switch: str) -> list[str] | None:
    if switch in ("auto", "-1"):
        return None
    if switch not in ("on", "off", "0"):
        raise ValueError("it only turns reasoning on or off; send thinking_token_budget instead")
    return [
        f"--default-chat-template-kwargs.{name}={str(switch == 'on').lower()}" for name in THINKING_SWITCHES
    ]


def _effort(level: str) -> list[str] | None:
    if level == "none":
        return _thinking("off")
    return None if level == "default" else [f"--default-chat-template-kwargs.reasoning_effort={level}"]


_TUNING = """
    -b= --batch-size= -ub= -tb= --threads-batch= --threads-http= -fa= --flash-attn= --prio*= --poll*=
    --numa= --mlock --mmap -lm= --load-mode= -lzm= --lazy-mode= --repack -nr --no-host --op-offload
    --swa-full --warmup -cb -nocb --cont-batching -kvu -no-kvu --kv-unified --cache-prompt --cache-reuse=
    -cram= --cache-ram= --cache-idle-slots -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms=
    --checkpoint-min-step= -dt= --defrag-thold= -sps= --slot-prompt-similarity= -fit= --fit= -fit[tc]=
    --fit-*= --check-tensors -bs --backend-sampling -kvo --kv-offload -to= --timeout= --sse-ping-interval=
    -s= --keep= --repeat-last-n= --samplers= --sampling-seq= --sampler-seq= --no-context-shift
"""
# The budget decides how far to draft.
_DRAFTING = """
    --draft-min= --draft-n-min= --spec-draft-n-min= --draft-p-*= --spec-draft-p-*= --spec-ngram-*= -cd=
    --ctx-size-draft= -ngld= --spec-draft-ngl= --*gpu-layers-draft= --spec-default --spec-type=
"""
_SERVING = """
    --jinja --reasoning-format= --prefill-assistant --metrics --slots --props --ui --webui --perf -v
    --verbose --log-verbose -lv= --verbosity= --log-verbosity= --log-colors= --log-prefix --log-timestamps
    --log-disable --mmproj-auto --mmproj-offload --no-mmproj --tags=
"""

FLAGS = table(
    (renamed("--model"), "-m="),
    (_from_hub("--model"), "-hf= -hfr= --hf-repo="),
    (renamed("--draft"), "-md= --model-draft= --spec-draft-model="),
    (_from_hub("--draft"), "-hfd= -hfrd= --hf-repo-draft= --spec-draft-hf="),
    (renamed("--num-speculative-tokens"), "--draft-max= --draft-n= --spec-draft-n-max="),
    (renamed("--max-model-len", "0"), "-c= --ctx-size="),
    (renamed("--threads", "-1"), "-t="),
    (renamed("--draft-threads", "-1"), "-td= --threads-draft= --spec-draft-threads="),
    (renamed("--max-num-seqs", "-1"), "-np= --parallel="),
    (
        Translated(lambda layers: ["--device=cpu"] if layers == "0" else None),
        "-ngl= --gpu-layers= --n-gpu-layers=",
    ),
    (Translated(_names), "-a= --alias="),
    (renamed("--chat-template"), "--chat-template-file="),
    (renamed("--default-chat-template-kwargs"), "--chat-template-kwargs="),
    (Translated(_effort), "--reasoning-effort="),
    (Translated(_thinking), "-rea= --reasoning= --reasoning-budget="),
    (Translated(lambda _: ["--no-enable-prefix-caching"]), "--no-cache-prompt"),
    (Translated(lambda _: ["--log-format=json"]), "--log-jsonl"),
    (renamed("--ssl-keyfile"), "--ssl-key-file="),
    (renamed("--ssl-certfile"), "--ssl-cert-file="),
    (renamed("--allowed-origins"), "--cors-origins="),
    (_default("temperature"), "--temp= --temperature="),
    (_default("top_k"), "--top-k="),
    (_default("top_p"), "--top-p="),
    (_default("min_p"), "--min-p="),
    (_default("repetition_penalty"), "--repeat-penalty="),
    (_default("max_new_tokens", "-1", "-2"), "--predict= --n-predict="),
    (Refused("llama.cpp and vLLM read it differently; write --n-predict or --nnodes", ("-1",)), "-n="),
    (Ignored(), _TUNING + _DRAFTING + _SERVING),
    (Refused("use --kv-cache-dtype fp8", ("f16", "bf16", "f32")), "-ct[kv]= -ct[kv]d= --cache-type-*="),
    (Refused("name the file as MODEL, in the form id:FILE.gguf"), "-hff= --hf-file="),
    (Refused("set the variable HF_TOKEN"), "-hft="),
    (Refused("set the variable HF_HUB_OFFLINE=1"), "--offline"),
    (Refused("Paceline serves text alone; leave it out"), "-mm= --mmproj= -mmu= --mmproj-url="),
    (Refused("Paceline only generates text"), "--embedding --embeddings --rerank --reranking --pooling="),
    (
        Refused("use --device, and -tp or -pp for several GPUs"),
        "-dev= -sm= --split-mode= -ts= --tensor-split= -mg= --main-gpu= --rpc=",
    ),
    (
        Refused("a model runs wholly on the CPU or wholly on GPUs; choose with --device", ("0",)),
        "-ot= --override-tensor= -cmoe --cpu-moe -ncmoe= --n-cpu-moe= -nkvo",
    ),
    (Refused("change the config with --hf-overrides"), "--rope-*= --yarn-*= --override-kv="),
    (Refused("an answer ends with the context; leave it out"), "--context-shift"),
    (Refused("send it in each request", ("0", "0.0")), "--presence-penalty= --frequency-penalty="),
    (
        Refused("send it in each request"),
        "--grammar= --grammar-file= -j= --json-schema= -jf= --json-schema-file= -l= --logit-bias= "
        "--ignore-eos",
    ),
    (
        Refused("Paceline has no such sampler; leave it out", ("0", "0.0")),
        "--mirostat*= --dry-*= --xtc-*= --dynatemp-*=",
    ),
    (Refused("Paceline has no such sampler; leave it out", ("1", "1.0", "-1")), "--typical*= --top-n*sigma="),
    (Refused("put a reverse proxy in front of the gateway for that"), "--api-prefix= --path="),
    (
        Refused("start a `paceline verifier` for each model, behind one `paceline gateway`"),
        "--models-dir= --models-preset= --models-max=",
    ),
)
