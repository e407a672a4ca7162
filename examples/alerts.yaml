# Prometheus alert rules. docs/operations.md explains each miss reason.
groups:
  - name: prefixstore
    rules:
      - alert: PrefixStoreMostlyMisses
        # Set the share below the part of your traffic that uses registered prompts.
        expr: |
          sum by (model_name) (rate(vllm:prefixstore_misses_total[10m]))
            > 0.5 * sum by (model_name) (rate(vllm:request_success_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most requests to {{ $labels.model_name }} use no stored state.
          description: Look at misses by reason, and run `prefixstore explain` on one request.
      - alert: PrefixStoreStalePrompts
        expr: max by (model_name) (vllm:prefixstore_prompts{status="stale"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Some prompts have no state for {{ $labels.model_name }}.
          description: The server's log names the setting that differs. Rebuild, or push and pull.
      - alert: PrefixStoreCannotServeAState
        expr: |
          sum by (model_name, reason) (increase(
            vllm:prefixstore_misses_total{reason=~"damaged|weights_changed|over_budget|untested_vllm"}[10m]
          )) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests that match a prompt miss because of {{ $labels.reason }}.
      - alert: PrefixStoreIsPartlyOff
        expr: max by (model_name, reason) (vllm:prefixstore_disabled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "prefixstore has switched something off ({{ $labels.reason }}). See the log."
      - alert: PrefixStoreCannotFollow
        expr: vllm:prefixstore_follow_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not up with the source that it follows."
