layers:
  - {type: embedding, nop: 64}
  - {type: lstm, nop: 256}
  - {type: dropout, ratio: 0.1}
  - {type: fc, nop: auto}
