layers:
  - {type: flatten}
  - {type: fc, nop: 128}
  - {type: relu}
  - {type: fc, nop: auto}
