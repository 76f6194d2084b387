name: paramserver
workers: 2
servers: 1
staleness: 2
