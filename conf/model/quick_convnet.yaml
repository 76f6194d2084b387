# For a CPU, where whitening, kept cheap by a stride or by pooling, ended less accurate.
layers:
  - {type: conv, nop: 24, kw: 3, bias: false}
  - {type: maxp, kw: 2}
  - {type: spatialbn, learn_scale: false, momentum: 0.4}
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
  - {type: global_avgp}
  - {type: fc, nop: auto, bias: false}
