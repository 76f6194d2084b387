# model=lstm, with its cell written out as a step network: a start for cells of your own.
layers:
  - {type: embedding, nop: 64}
  - type: recurrent
    states: {h: 256, c: 256}
    step:
      - {from: x, to: from_x, layers: [{type: fc, nop: 1024}]}
      - {from: h, to: from_h, layers: [{type: fc, nop: 1024, bias: false}]}
      - from: [from_x, from_h]
        to: [i, f, g, o]
        layers:
          - {type: addtable}
          - {type: recursive-split, dim: 2, spec: [256, 256, 256, 256]}
          - type: parallel
            layers: [{type: sigmoid}, {type: sigmoid}, {type: tanh}, {type: sigmoid}]
      - {from: [f, c], to: kept, layers: [{type: multable}]}
      - {from: [i, g], to: added, layers: [{type: multable}]}
      - {from: [kept, added], to: c, layers: [{type: addtable}]}
      - {from: c, to: shown, layers: [{type: tanh}]}
      - {from: [o, shown], to: h, layers: [{type: multable}]}
  - {type: dropout, ratio: 0.1}
  - {type: fc, nop: auto}
