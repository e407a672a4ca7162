# Prometheus alert rules. docs/operations.md explains each miss reason.
groups:
  - name: prefixstore
    rules:
      - alert: PrefixStoreMostlyMisses
        # Builds count as neither. If much of your traffic has no fixed prompt, scale one side.
        expr: |
          sum by (model_name) (rate(vllm:prefixstore_misses_total[10m]))
            > sum by (model_name) (rate(vllm:prefixstore_hits_total[10m]))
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
