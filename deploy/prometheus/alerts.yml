# Each runbook annotation is a section of docs/operate/runbook.md. Prefix it with where you keep the docs.
groups:
  - name: txcoord
    rules:
      - alert: TxcoordNotServing
        # A dead daemon has no series, so this goes by those of the last day. The parts are: a job
        # with none ready; in another job, a daemon with a log of its own; and none seen at all.
        expr: |-
          count by (job) (last_over_time(txcoord_ready[1d])) unless on (job) txcoord_ready == 1
          or (
            count by (job, instance) (last_over_time(txcoord_log_shared[1d]) == 0)
            and on (job, instance) (up == 0 or txcoord_ready == 0)
            and on (job) txcoord_ready == 1
          )
          or absent_over_time(txcoord_ready[1d])
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A deployment has no coordinator that takes work.
          runbook: docs/operate/runbook.md#txcoordnotserving

      - alert: TxcoordInDoubt
        expr: txcoord_in_doubt_transactions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Prepared branches hold locks, and the log has no decision for them.
          runbook: docs/operate/runbook.md#txcoordindoubt

      - alert: TxcoordHeuristicOutcome
        expr: txcoord_heuristic_transactions > 0
        labels: {severity: critical}
        annotations:
          summary: A branch did not follow its decision, so data may disagree.
          runbook: docs/operate/runbook.md#txcoordheuristicoutcome

      - alert: TxcoordStuckCommits
        expr: txcoord_stuck_transactions > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A participant has not applied transactions that committed.
          runbook: docs/operate/runbook.md#txcoordstuckcommits

      - alert: TxcoordLogFailing
        expr: increase(txcoord_log_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The decision log has failed lately.
          runbook: docs/operate/runbook.md#txcoordlogfailing

      - alert: TxcoordLogFull
        expr: max_over_time(txcoord_log_full[5m]) == 1
        labels: {severity: critical}
        annotations:
          summary: New work is refused, as the log's disk is full.
          runbook: docs/operate/runbook.md#txcoordlogfull

      - alert: TxcoordStalled
        expr: txcoord_stalled_transactions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Work is waiting, and little commits.
          runbook: docs/operate/runbook.md#txcoordstalled

      - alert: TxcoordLogFilling
        expr: >-
          predict_linear(txcoord_log_free_bytes[30m], 4 * 3600) < 0
          or txcoord_log_free_bytes < txcoord_log_size_bytes / 4
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The log's disk is nearly full, or will be within four hours.
          runbook: docs/operate/runbook.md#txcoordlogfilling

      - alert: TxcoordBranchesOverdue
        expr: txcoord_participant_in_doubt_branches > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A participant has prepared branches that hear no decision.
          runbook: docs/operate/runbook.md#txcoordbranchesoverdue

      - alert: TxcoordParticipantQuarantined
        expr: txcoord_quarantined_participants > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A store is refused until an operator accepts it.
          runbook: docs/operate/runbook.md#txcoordparticipantquarantined

      - alert: TxcoordParticipantDetached
        expr: txcoord_detached_participants > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A participant has no process attached.
          runbook: docs/operate/runbook.md#txcoordparticipantdetached

      - alert: TxcoordCallersInDoubt
        expr: increase(txcoord_client_transactions_total{outcome="in_doubt"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Callers could not learn whether their transactions committed.
          runbook: docs/operate/runbook.md#txcoordcallersindoubt

      - alert: TxcoordManyAborts
        expr: |-
          sum by (job, instance) (rate(txcoord_aborts_total{reason!~"application_error|requested|needs_separate_prepare|lock_timeout|lock_acquire_timeout|prepare_timeout"}[5m]))
          / sum by (job, instance) (rate(txcoord_transactions_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of transactions abort, and not by the application's choice.
          runbook: docs/operate/runbook.md#txcoordmanyaborts

      - alert: TxcoordLockTimeouts
        expr: sum by (job, instance) (rate(txcoord_timeouts_total{kind=~"lock|lock_acquire"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Transactions keep timing out on locks.
          runbook: docs/operate/runbook.md#txcoordlocktimeouts

      - alert: TxcoordPrepareTimeouts
        expr: sum by (job, instance) (rate(txcoord_timeouts_total{kind="prepare"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Votes keep arriving too late.
          runbook: docs/operate/runbook.md#txcoordpreparetimeouts

      - alert: TxcoordSlowLog
        expr: histogram_quantile(0.99, rate(txcoord_log_write_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1% of log writes take over 100 ms.
          runbook: docs/operate/runbook.md#txcoordslowlog

      - alert: TxcoordSlowStorage
        expr: histogram_quantile(0.99, rate(txcoord_participant_storage_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The slowest 1% of a participant's writes take over 100 ms.
          runbook: docs/operate/runbook.md#txcoordslowstorage

      - alert: TxcoordOverloaded
        expr: >-
          sum by (job, instance) (rate(txcoord_refusals_total{reason="overloaded"}[5m])) > 0
          or sum by (job, instance) (rate(txcoord_client_refusals_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: New work keeps being refused at a limit.
          runbook: docs/operate/runbook.md#txcoordoverloaded

      - alert: TxcoordSagasWaiting
        expr: txcoord_stuck_sagas + txcoord_paused_sagas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Sagas are stuck or paused.
          runbook: docs/operate/runbook.md#txcoordsagaswaiting

      - alert: TxcoordCallsWaiting
        expr: sum by (job, instance) (txcoord_pending_calls{status=~"stuck|paused"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Enqueued calls are stuck or paused.
          runbook: docs/operate/runbook.md#txcoordcallswaiting

      - alert: TxcoordNoStandby
        expr: |-
          sum by (job) (txcoord_role{role="standby"}) == 0
          and max by (job) (txcoord_log_shared * txcoord_ready) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No daemon stands by to replace the leader.
          runbook: docs/operate/runbook.md#txcoordnostandby

      - alert: TxcoordFrequentTakeovers
        expr: sum by (job) (increase(txcoord_takeovers_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing.
          runbook: docs/operate/runbook.md#txcoordfrequenttakeovers

      - alert: TxcoordCallersRefused
        expr: sum by (job, instance) (rate(txcoord_refusals_total{reason=~"unauthenticated|permission_denied"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Callers keep being refused for their tokens.
          runbook: docs/operate/runbook.md#txcoordcallersrefused

      - alert: TxcoordCertificateExpiring
        expr: >-
          txcoord_certificate_remaining_seconds < 14 * 86400
          and txcoord_certificate_remaining_seconds < txcoord_certificate_lifetime_seconds / 5
        labels: {severity: warning}
        annotations:
          summary: The daemon's certificate expires soon, or has expired.
          runbook: docs/operate/runbook.md#txcoordcertificateexpiring
