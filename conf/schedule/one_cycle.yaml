name: one_cycle
start: 0.04
peak_at: 0.25
final: 0.0
