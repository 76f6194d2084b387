# Whitening with a stride of 2 leaves the convolutions a quarter of the pixels.
layers:
  - {type: whiten, dw: 2}
  - {type: relu}
  - {type: conv, nop: 64, kw: 3, bias: false, init: identity}
  - {type: maxp, kw: 2}
  - {type: spatialbn, learn_scale: false, momentum: 0.4}
  - {type: relu}
  - {type: conv, nop: 128, kw: 3, bias: false, init: identity}
  - {type: maxp, kw: 2}
  - {type: spatialbn, learn_scale: false, momentum: 0.4}
  - {type: relu}
  - {type: conv, nop: 128, kw: 3, bias: false, init: identity}
  - {type: spatialbn, learn_scale: false, momentum: 0.4}
  - {type: relu}
  - {type: global_maxp}
  - {type: fc, nop: auto, bias: false}
  - {type: scale, factor: 0.2}
