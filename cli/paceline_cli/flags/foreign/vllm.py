"""The flags of `vllm serve` 0.36 that Paceline lacks, with some of earlier versions and of Aphrodite."""

from paceline_cli.flags.foreign.rules import Ignored, Refused, Translated, renamed, table

# Values of flags that both servers have. None ignores the flag.
VALUES: dict[str, dict[str, str | None]] = {
    "--max-model-len": dict.fromkeys(("-1", "auto")),
    "--threads": {"-1": None},  # llama.cpp's
    "--load-format": dict.fromkeys(("mistral", "hf", "fastsafetensors", "instanttensor", "runai_streamer")),
    "--kv-cache-dtype": {"bfloat16": None, "fp8_e5m2": "fp8", "fp8_ds_mla": "fp8"},
    "--quantization": {"int8_per_channel_weight_only": "int8", "moe_wna16": None},
}

_TUNING = """
    --async-scheduling --async-scheduling-depth= --enable-chunked-prefill --block-size= --swap-space=
    --num-gpu-blocks-override= --num-scheduler-steps= --long-prefill-token-threshold-adaptive
    --long-prefill-token-threshold= --max-num-scheduled-tokens= --max-num-partial-prefills=
    --stream-interval= --scheduler-reserve-full-isl --enable-prefill-hold --prefill-hold-*=
    --prefill-schedule-interval= --cache-aware-admission-*= --watermark= --prefix-caching-hash-algo=
    --prefix-match-unit= --prefix-cache-retention-interval= --use-v2-block-manager
    --disable-hybrid-kv-cache-manager --kv-sharing-fast-prefill --enable-extensible-kv-cache
    --swa-bounded-replay --disable-cascade-attn --performance-mode= --optimization-level= -O[0-3] -O=
    --compilation-config= -cc= --kernel-config= --ir-op-priority= --cudagraph-capture-sizes=
    --cuda-graph-sizes= --max-cudagraph-capture-size= --max-context-len-to-capture=
    --max-seq-len-to-capture= --enable-flashinfer-autotune --monokernel= --attention-config= -ac=
    --attention-backend= --moe-backend= --linear-backend= --gdn-prefill-backend= --kda-*-backend=
    --sparse-indexer-topk-backend= --guided-decoding-backend= --additional-config= --mamba-*=
    --enable-mamba-* --use-replayssm --replayssm-buffer-len= --use-fp64-gumbel --model-impl=
    --enable-cumem-allocator --enable-shm-tensor-arena --numa-bind --numa-bind-*= --uvloop --seed=
    --renderer-num-workers= --api-server-count= -asc= --max-logprobs= --max-tokenize-tokens=
    --watchdog-config=
"""
_PARALLELISM = """
    --enable-expert-parallel -ep --enable-eplb --eplb-config= --expert-placement-strategy= --all2all-*=
    --enable-ep-weight-filter --disable-custom-all-reduce --distributed-executor-backend= --enable-hc-sp
    --distributed-timeout-seconds= --cpu-distributed-timeout-seconds= --enable-dbo --dbo-*= --ubatch-size=
    --disable-nccl-for-dp-synchronization --dp-sync-interval= --dp-supervisor-*= --dcp-q-replicate --dcp-*=
    --cp-kv-cache-interleave-size= --enable-batch-sharded-sampling --pp-microbatch-min-tokens=
    --max-parallel-loading-workers=
"""
# Hugging Face's files are always the ones that are read.
_LOADING = """
    --tokenizer-mode= --config-format= --safetensors-*= --shuffle-safetensors-files --use-tqdm-on-load
    --model-loader-extra-config= --pt-load-map-location= --ignore-patterns= --release-weight-page-cache
    --allow-deprecated-quantization --calculate-kv-scales --fail-on-environ-validation
"""
# Tools and reasoning are always read, in the model's own format.
_PARSING = """
    --enable-auto-tool-choice --enable-reasoning --reasoning-parser= --reasoning-parser-plugin=
    --reasoning-config= --tool-parser-plugin= --tool-call-parser-plugin= --chat-template-content-format=
    --exclude-tools-when-tool-choice-none --cohere-is-reasoning-model --cohere-format=
    --anthropic-disabled-thinking-effort=
"""
# A request with an image is refused.
_MULTIMODAL = """
    --language-model-only --limit-mm-per-prompt= --mm-device-do-normalize --mm-*= --skip-mm-profiling
    --disable-chunked-mm-input --interleave-mm-strings --enable-mm-embeds --media-io-kwargs=
    --video-pruning-*= --allowed-local-media-path= --allowed-media-domains= --encoder-cache-size=
    --trust-request-mm-kwargs --disable-mm-preprocessor-cache --enable-flash-late-interaction
"""
_REPORTING = """
    --disable-log-stats --aggregate-engine-logging --log-level= --logging-config= --uvicorn-log-level=
    --disable-uvicorn-access-log --disable-access-log-for-endpoints= --max-log-len= --enable-log-outputs
    --enable-log-deltas --log-error-stack --enable-logging-iteration-details --collect-detailed-traces=
    --show-hidden-metrics-for-version= --custom-histogram-buckets= --kv-cache-metrics
    --kv-cache-metrics-sample= --cudagraph-metrics --enable-mfu-metrics --per-request-spec-decode-metrics=
    --enable-per-request-metrics --enable-layerwise-nvtx-tracing --ray-workers-use-nsight --profiler-config=
    --jit-monitor-verbose --jit-monitor-mode= --enable-prompt-tokens-details --enable-server-load-tracking
    --fingerprint-*= --enable-request-id-headers --disable-fastapi-docs --enable-offline-docs
    --sse-keep-alive-interval= --grpc
"""
_REPLICAS = "start a `paceline verifier` for each replica, behind one `paceline gateway`"

FLAGS = table(
    (renamed("--speculative-config"), "-sc="),
    (renamed("--speculative-config.method"), "--spec-method="),
    (renamed("--speculative-config.model"), "--spec-model="),
    (renamed("--speculative-config.num_speculative_tokens"), "--spec-tokens="),
    (renamed("--gpu-memory-utilization"), "--device-memory-utilization="),
    (renamed("--max-waiting-requests"), "--max-num-queued-reqs="),
    (renamed("--max-num-seqs"), "--max-num-active-seqs="),
    (renamed("--drain-timeout"), "--shutdown-timeout="),
    (Translated(lambda _: ["--no-enable-log-requests"]), "--disable-log-requests"),
    (Refused("Paceline serves text alone"), "--mm-encoder-only"),
    (Ignored(), _TUNING + _PARALLELISM + _LOADING + _PARSING + _MULTIMODAL + _REPORTING),
    (Refused(_REPLICAS, ("1",)), "--data-parallel-size= -dp= --data-parallel-size-local= -dpl="),
    (
        Refused(_REPLICAS),
        "--data-parallel-*-lb --data-parallel-*= -dp[ehm] -dp[abnpr]= --headless --enable-elastic-ep",
    ),
    (Refused("use -tp or -pp", ("1",)), "--*-context-parallel-size= -dcp= -pcp="),
    (Refused("start `paceline verifier` on each host with torchrun", ("1",)), "--nnodes="),
    (
        Refused("start `paceline verifier` on each host with torchrun"),
        "--node-rank= -r= --master-addr= --master-port=",
    ),
    (
        Refused("merge the adapter into the model, and serve the result"),
        "--enable-*lora* --fully-sharded-loras --specialize-active-lora --*lora*=",
    ),
    (
        Refused("use --quantization, -tp or -pp to make the model fit", ("0",)),
        "--cpu-offload-*= --offload-*=",
    ),
    (
        Refused("KV pages stay in the verifier; --kv-cache-memory-bytes sets their room"),
        "--kv-transfer-config= --kv-offloading-*= --kv-events-config= --ec-*-config= "
        "--kv-cache-dtype-skip-layers=",
    ),
    (
        Refused("Paceline only generates text", ("auto", "generate", "none")),
        "--task= --runner= --convert= --pooler-config=",
    ),
    (Refused("set rope_parameters with --hf-overrides"), "--rope-scaling= --rope-theta="),
    (Refused("change the config with --hf-overrides"), "--hf-config-path= --disable-sliding-window"),
    (Refused("use --tokenizer NAME@REVISION"), "--tokenizer-revision="),
    (Refused("use --revision"), "--code-revision="),
    (Refused("set the variable HF_TOKEN"), "--hf-token="),
    (Refused("set the variable CUDA_VISIBLE_DEVICES"), "--device-ids="),
    (Refused("use --quantization"), "--quantization-config="),
    (Refused("give the template with --chat-template"), "--trust-request-chat-template"),
    (Refused("run tools in the client, as functions"), "--tool-server="),
    (Refused("mark a tool as strict in the request"), "--tool-strict-level="),
    (Refused("send stream_options.include_usage in the request"), "--enable-force-include-usage"),
    (Refused("send return_token_ids in the request"), "--return-tokens-as-token-ids"),
    (Refused("send logit_bias or a grammar in the request"), "--logits-processors= --masked-token-ids="),
    (Refused("logprobs are always the model's own", ("raw_logprobs",)), "--logprobs-mode="),
    (Refused("tenants share a verifier equally; leave it out", ("fcfs",)), "--scheduling-policy="),
    (Refused("leave it out", ("assistant",)), "--response-role="),
    (
        Refused("JSON has one fixed layout, and reasoning may come first; leave it out"),
        "--structured-outputs-config=",
    ),
    (
        Refused("use --allowed-origins, which allows every header", ('["*"]',)),
        "--allowed-methods= --allowed-headers=",
    ),
    (
        Refused("put a reverse proxy in front of the gateway for that"),
        """--uds= --root-path= --middleware= --allow-credentials --ssl-ca-certs= --ssl-cert-reqs=
        --ssl-ciphers= --enable-ssl-refresh""",
    ),
    (
        Refused("use `paceline up`, or a verifier's --mtp, --draft-head or --proposer"),
        "--speculative-config=",
    ),
    (
        Refused("Paceline has nothing like it; leave it out"),
        """--enable-sleep-mode --sleep-mode-offload-cudagraph --sleep-*= --enable-nccl-comm-suspend
        --tokens-only --skip-tokenizer-init --enable-prompt-embeds --enable-prompt-token-ids
        --enable-return-routed-experts --return-sampling-mask --enable-trace-replay
        --enable-fault-tolerance --enable-scale-out --*-config= --checkpoint-prepare-on-startup
        --enable-tokenizer-info-endpoint --*-cls= --model-class-overrides= --io-processor-plugin=
        --endpoint-plugin-stop-timeout= --reasoning-effort-map= --max-num-queued-tokens=
        --max-*-kv-loads*= --elastic-ep-max-dp-size= --headless-client-handshake-address= -dc=""",
    ),
)
