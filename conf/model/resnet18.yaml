# ResNet-18 for 32x32 images: a 3x3 stem, then four stages of two blocks.
layers:
  - {type: conv, nop: 64, kw: 3, bias: false}
  - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 64, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 64, kw: 3, bias: false}
      - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 64, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 64, kw: 3, bias: false}
      - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 128, kw: 3, dw: 2, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 128, kw: 3, bias: false}
      - {type: spatialbn}
    shortcut: [{type: conv, nop: 128, kw: 1, dw: 2, bias: false}, {type: spatialbn}]
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 128, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 128, kw: 3, bias: false}
      - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 256, kw: 3, dw: 2, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 256, kw: 3, bias: false}
      - {type: spatialbn}
    shortcut: [{type: conv, nop: 256, kw: 1, dw: 2, bias: false}, {type: spatialbn}]
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 256, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 256, kw: 3, bias: false}
      - {type: spatialbn}
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 512, kw: 3, dw: 2, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 512, kw: 3, bias: false}
      - {type: spatialbn}
    shortcut: [{type: conv, nop: 512, kw: 1, dw: 2, bias: false}, {type: spatialbn}]
  - {type: relu}
  - type: residual
    layers:
      - {type: conv, nop: 512, kw: 3, bias: false}
      - {type: spatialbn}
      - {type: relu}
      - {type: conv, nop: 512, kw: 3, bias: false}
      - {type: spatialbn}
  - {type: relu}
  - {type: global_avgp}
  - {type: fc, nop: auto}
