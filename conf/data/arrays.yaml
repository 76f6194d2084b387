name: arrays
path: null
test_path: null
limit: null
task: ${oc.select:task.name,null}
