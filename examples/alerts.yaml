# Prometheus alert rules. docs/metrics.md explains them.
groups:
  - name: prefixstore
    rules:
      - record: prefixstore:computed_share:10m
        expr: |
          sum by (model_name) (rate(vllm:prefixstore_prompt_tokens_total{source="computed"}[10m]))
            / sum by (model_name) (rate(vllm:prefixstore_prompt_tokens_total[10m]))
      - record: prefixstore:computed_share:day_before
        expr: |
          sum by (model_name) (
            rate(vllm:prefixstore_prompt_tokens_total{source="computed"}[1d] offset 30m)
          ) / sum by (model_name) (rate(vllm:prefixstore_prompt_tokens_total[1d] offset 30m))
      - alert: PrefixStoreSavingHasFallen
        # The last line keeps it quiet while there are too few requests to tell.
        expr: |
          prefixstore:computed_share:10m > prefixstore:computed_share:day_before + 0.1
            and (
              prefixstore:computed_share:10m > 1.5 * prefixstore:computed_share:day_before
              or 1 - prefixstore:computed_share:10m < (1 - prefixstore:computed_share:day_before) / 2
            )
            and sum by (model_name) (increase(vllm:prefixstore_prompt_tokens_total[10m])) > 50000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} computes far more of its prompt tokens than it used to."
          description: Run `prefixstore status`, and `prefixstore explain` on a recent request.
      - alert: PrefixStoreRequestsLeaveAPromptEarly
        expr: |
          sum by (model_name, prompt) (increase(vllm:prefixstore_left_early_total[10m])) >= 10
            unless sum by (model_name, prompt) (increase(vllm:prefixstore_hits_total[10m]))
              > 4 * sum by (model_name, prompt) (increase(vllm:prefixstore_left_early_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests leave the prompt {{ $labels.prompt }} early, and compute the rest of it.
          description: Run `prefixstore explain` on one of them, to see where.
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
