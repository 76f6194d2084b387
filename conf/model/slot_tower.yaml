layers:
  - {type: slot_embedding, nop: 8, lr: 0.05}
  - {type: fc, nop: 64}
  - {type: relu}
  - {type: fc, nop: 32}
  - {type: relu}
  - {type: fc, nop: auto}
  - {type: sigmoid}
