# Pooling comes before the batch norm, which then has a quarter of the work.
layers:
  - {type: conv, nop: 32, kw: 3, bias: false}
  - {type: maxp, kw: 2, dw: 2}
  - {type: spatialbn}
  - {type: relu}
  - {type: conv, nop: 64, kw: 3, bias: false}
  - {type: maxp, kw: 2, dw: 2}
  - {type: spatialbn}
  - {type: relu}
  - {type: conv, nop: 128, kw: 3, bias: false}
  - {type: maxp, kw: 2, dw: 2}
  - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 128, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
  - {type: reshape, dir: 4-2}
  - {type: fc, nop: auto}
