# After a change, run `make monitoring`, which copies these rules for the Prometheus Operator.
groups:
  - name: paceline-users
    rules:
      - alert: PacelineNoGateway
        expr: (count(paceline_gateway_open_requests) or vector(0)) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway reports metrics.
          description: Either nothing serves, or Prometheus cannot reach the metrics ports.

      - alert: PacelineNoVerifier
        expr: max by (namespace) (paceline_gateway_verifiers{state="ready"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway has a ready verifier.
          description: Every request fails. `paceline status` gives each verifier's reason.

      # Computed as 1 - the share of other codes, because an error code has no series until it first occurs.
      - alert: PacelineRequestsFail
        expr: |
          1 - (
            sum by (namespace, model_name) (
              rate(paceline_gateway_requests_total{code!~"INTERNAL|UNAVAILABLE|UNKNOWN|DATA_LOSS"}[5m])
              or 0 * rate(paceline_gateway_requests_total[5m]))
            / sum by (namespace, model_name) (rate(paceline_gateway_requests_total[5m]))
          ) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests fail through no fault of the client.'
          description: The gateway's log has the code and the request id of each.

      - alert: PacelineRequestsRefused
        expr: |
          1 - (
            sum by (namespace, model_name) (
              rate(paceline_gateway_requests_total{code!="RESOURCE_EXHAUSTED"}[5m])
              or 0 * rate(paceline_gateway_requests_total[5m]))
            / sum by (namespace, model_name) (rate(paceline_gateway_requests_total[5m]))
          ) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests are refused for want of room.'
          description: Add verifiers, unless it is one team that has reached its limit.

      - alert: PacelineSlowFirstToken
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, model_name, le) (rate(paceline_time_to_first_token_seconds_bucket[5m]))
          ) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 10 s for its first token.
          description: If requests are queued, add verifiers. Otherwise the prompts are long for this hardware.

  - name: paceline-capacity
    rules:
      - alert: PacelineReplicaDown
        expr: up{job=~"paceline-.+"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.job }} at {{ $labels.instance }} does not answer.'
          description: A service has metrics even while it loads, so this one is crashing, frozen or cut off.

      - alert: PacelineRequestsQueue
        expr: avg by (namespace, model_name) (avg_over_time(paceline_num_requests_waiting[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests keep waiting for a verifier of {{ $labels.model_name }}.
          description: Add verifiers, or raise their autoscaler's maxReplicas.

      - alert: PacelinePreemptions
        expr: |
          sum by (namespace, model_name) (rate(paceline_num_preemptions_total[5m]))
          / sum by (namespace, model_name) (rate(paceline_request_success_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Verifiers of {{ $labels.model_name }} run out of KV pages and repeat work.
          description: Give them more memory, or add verifiers.

  # Output never depends on drafts, so none of these is critical.
  - name: paceline-speculation
    rules:
      - alert: PacelineHandshakeRefused
        expr: |
          sum by (namespace, model_name) (rate(paceline_spec_decode_handshakes_total{result="refused"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A proposer does not fit {{ $labels.model_name }}.
          description: '`paceline status` gives the reason, such as the token ids that differ.'

      - alert: PacelineNoProposer
        expr: |
          count by (namespace, model_name) (
            paceline_spec_decode_proposers_ready == 0 and paceline_spec_decode_proposers_known > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} verifiers of {{ $labels.model_name }} reach none of their proposers.'
          description: They serve without a draft model. `paceline status` gives the reason.

      - alert: PacelineDraftsLate
        expr: |
          sum by (namespace, model_name) (rate(paceline_spec_decode_replies_total{outcome=~"late|declined"}[5m]))
          / sum by (namespace, model_name) (
            rate(paceline_spec_decode_replies_total{outcome=~"on_time|late|declined"}[5m])
          ) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the drafts asked for are late or declined.'
          description: Add proposers, or move them closer to the verifiers.

      - alert: PacelineSpeculationLoses
        expr: |
          1 + sum by (namespace, model_name) (
            rate(paceline_spec_decode_saved_seconds_total[15m]) - rate(paceline_spec_decode_spent_seconds_total[15m]))
          / sum by (namespace, model_name) (
            rate(paceline_step_seconds_sum[15m]) + rate(paceline_spec_decode_wait_seconds_sum[15m])
          ) < 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Speculation runs {{ $labels.model_name }} at {{ $value | humanizePercentage }} of its plain speed.
          description: The adaptive budget should prevent this. Look for --speculation-budget fixed.
