# Values for the prometheus-adapter Helm chart: the metrics that k8s/base/autoscalers.yaml scales on.
prometheus:
  url: http://prometheus-operated.monitoring.svc
  port: 9090

rules:
  default: false
  custom:
    - name: {as: paceline_verifier_requests}
      seriesQuery: paceline_num_requests_running{namespace!="",pod!=""}
      resources: &pod
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: >-
        sum by (<<.GroupBy>>) (
        avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])
        + avg_over_time(paceline_num_requests_waiting{<<.LabelMatchers>>}[1m]))
    - name: {as: paceline_verifier_kv_usage}
      seriesQuery: paceline_kv_cache_usage_perc{namespace!="",pod!=""}
      resources: *pod
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - name: {as: paceline_proposer_sessions}
      seriesQuery: paceline_proposer_sessions{namespace!="",pod!=""}
      resources: *pod
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - name: {as: paceline_proposer_kv_usage}
      seriesQuery: paceline_proposer_kv_cache_usage_perc{namespace!="",pod!=""}
      resources: *pod
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - name: {as: paceline_gateway_requests}
      seriesQuery: paceline_gateway_open_requests{namespace!="",pod!=""}
      resources: *pod
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
