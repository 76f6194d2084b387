layers:
  - {type: slot_linear, lr: 0.05, damping: 4}
  - {type: sigmoid}
