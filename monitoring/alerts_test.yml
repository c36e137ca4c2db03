# promtool test rules monitoring/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a healthy fleet, an idle one and one without proposers raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-verifier"}', values: 1+0x60}
      - {series: 'up{job="another"}', values: 0+0x60}
      - {series: paceline_gateway_open_requests, values: 0+0x60}
      - {series: 'paceline_gateway_verifiers{state="ready", instance="a"}', values: 2+0x60}
      - {series: 'paceline_gateway_verifiers{state="ready", instance="b"}', values: 0+0x60}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="OK"}', values: 0+100x60}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="INVALID_ARGUMENT"}', values: 0+50x60}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="UNAVAILABLE"}', values: 0+1x60}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="RESOURCE_EXHAUSTED"}', values: 0+5x60}
      - {series: 'paceline_gateway_requests_total{model_name="idle", code="INTERNAL"}', values: 7+0x60}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="10"}', values: 0+97x60}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="25"}', values: 0+100x60}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x60}
      - {series: 'paceline_num_requests_waiting{model_name="m"}', values: 0+0x40 30 30 0+0x17}
      - {series: 'paceline_num_preemptions_total{model_name="m"}', values: 0+5x60}
      - {series: 'paceline_request_success_total{model_name="m"}', values: 0+100x60}
      - {series: 'paceline_spec_decode_handshakes_total{model_name="m", result="refused"}', values: 0+0x40 1+0x19}
      - {series: 'paceline_spec_decode_proposers_ready{model_name="alone"}', values: 0+0x60}
      - {series: 'paceline_spec_decode_proposers_known{model_name="alone"}', values: 0+0x60}
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="on_time"}', values: 0+90x60}
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="late"}', values: 0+10x60}
      - {series: 'paceline_step_seconds_sum{model_name="m"}', values: 0+55x60}
      - {series: 'paceline_spec_decode_wait_seconds_sum{model_name="m"}', values: 0+5x60}
      - {series: 'paceline_spec_decode_saved_seconds_total{model_name="m"}', values: 0+4x60}
      - {series: 'paceline_spec_decode_spent_seconds_total{model_name="m"}', values: 0+7x60}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 60m
        exp_samples: []

  - name: the gateways lose their verifiers, and then go away
    interval: 1m
    input_series:
      - {series: paceline_gateway_open_requests, values: 0+0x9 stale}
      - {series: 'paceline_gateway_verifiers{state="ready", namespace="n"}', values: 1 1 0+0x7 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: PacelineNoVerifier, exp_alerts: []}
      - eval_time: 5m
        alertname: PacelineNoVerifier
        exp_alerts:
          - exp_labels: {severity: critical, namespace: "n"}
            exp_annotations:
              summary: No gateway has a ready verifier.
              description: Every request fails. `paceline status` gives each verifier's reason.
      - {eval_time: 9m, alertname: PacelineNoGateway, exp_alerts: []}
      - eval_time: 13m
        alertname: PacelineNoGateway
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No gateway reports metrics.
              description: Either nothing serves, or Prometheus cannot reach the metrics ports.

  - name: failures count even if no request has ever succeeded
    interval: 1m
    input_series:
      - {series: 'paceline_gateway_requests_total{model_name="m", code="UNAVAILABLE"}', values: 0+10x20}
    alert_rule_test:
      - eval_time: 10m
        alertname: PacelineRequestsFail
        exp_alerts:
          - exp_labels: {severity: critical, model_name: m}
            exp_annotations:
              summary: 100% of requests fail through no fault of the client.
              description: The gateway's log has the code and the request id of each.
      - {eval_time: 20m, alertname: PacelineRequestsRefused, exp_alerts: []}

  - name: too few verifiers
    interval: 1m
    input_series:
      - {series: 'up{job="paceline-verifier", instance="v:9102"}', values: 0+0x20}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="OK"}', values: 0+30x20}
      - {series: 'paceline_gateway_requests_total{model_name="m", code="RESOURCE_EXHAUSTED"}', values: 0+10x20}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="10"}', values: 0+90x20}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="25"}', values: 0+100x20}
      - {series: 'paceline_time_to_first_token_seconds_bucket{model_name="m", le="+Inf"}', values: 0+100x20}
      - {series: 'paceline_num_requests_waiting{model_name="m"}', values: 4+0x20}
      - {series: 'paceline_num_preemptions_total{model_name="m"}', values: 0+6x20}
      - {series: 'paceline_request_success_total{model_name="m"}', values: 0+30x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: PacelineRequestsFail, exp_alerts: []}
      - eval_time: 20m
        alertname: PacelineRequestsRefused
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: 25% of requests are refused for want of room.
              description: Add verifiers, unless it is one team that has reached its limit.
      - eval_time: 20m
        alertname: PacelineSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: One request in twenty waits over 10 s for its first token.
              description: If requests are queued, add verifiers. Otherwise the prompts are long for this hardware.
      - eval_time: 20m
        alertname: PacelineReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, job: paceline-verifier, instance: "v:9102"}
            exp_annotations:
              summary: paceline-verifier at v:9102 does not answer.
              description: A service has metrics even while it loads, so this one is crashing, frozen or cut off.
      - eval_time: 20m
        alertname: PacelineRequestsQueue
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: Requests keep waiting for a verifier of m.
              description: Add verifiers, or raise their autoscaler's maxReplicas.
      - eval_time: 20m
        alertname: PacelinePreemptions
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: Verifiers of m run out of KV pages and repeat work.
              description: Give them more memory, or add verifiers.

  - name: proposers that do not fit
    interval: 1m
    input_series:
      - {series: 'paceline_spec_decode_handshakes_total{model_name="m", result="refused"}', values: 0+12x20}
      - {series: 'paceline_spec_decode_proposers_ready{model_name="m", instance="a"}', values: 0+0x20}
      - {series: 'paceline_spec_decode_proposers_known{model_name="m", instance="a"}', values: 3+0x20}
      - {series: 'paceline_spec_decode_proposers_ready{model_name="m", instance="b"}', values: 0+0x20}
      - {series: 'paceline_spec_decode_proposers_known{model_name="m", instance="b"}', values: 3+0x20}
      - {series: 'paceline_spec_decode_proposers_ready{model_name="m", instance="c"}', values: 1+0x20}
      - {series: 'paceline_spec_decode_proposers_known{model_name="m", instance="c"}', values: 3+0x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: PacelineHandshakeRefused
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: A proposer does not fit m.
              description: '`paceline status` gives the reason, such as the token ids that differ.'
      - eval_time: 20m
        alertname: PacelineNoProposer
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: 2 verifiers of m reach none of their proposers.
              description: They serve without a draft model. `paceline status` gives the reason.

  - name: slow proposers under a fixed budget
    interval: 1m
    input_series:
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="on_time"}', values: 0+60x40}
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="ahead"}', values: 0+900x40}
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="late"}', values: 0+30x40}
      - {series: 'paceline_spec_decode_replies_total{model_name="m", outcome="declined"}', values: 0+10x40}
      - {series: 'paceline_step_seconds_sum{model_name="m"}', values: 0+30x40}
      - {series: 'paceline_spec_decode_wait_seconds_sum{model_name="m"}', values: 0+30x40}
      - {series: 'paceline_spec_decode_saved_seconds_total{model_name="m"}', values: 0+20x40}
      - {series: 'paceline_spec_decode_spent_seconds_total{model_name="m"}', values: 0+35x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: PacelineDraftsLate
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: 40% of the drafts asked for are late or declined.
              description: Add proposers, or move them closer to the verifiers.
      - eval_time: 40m
        alertname: PacelineSpeculationLoses
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations:
              summary: Speculation runs m at 75% of its plain speed.
              description: The adaptive budget should prevent this. Look for --speculation-budget fixed.
