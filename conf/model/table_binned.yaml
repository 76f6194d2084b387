layers:
  - {type: binned_fc, nop: 128}
  - {type: relu}
  - {type: dropout, ratio: 0.1}
  - {type: fc, nop: 64}
  - {type: relu}
  - {type: fc, nop: auto}
