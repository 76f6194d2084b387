name: table
path: null
test_path: null
label: null
limit: null
task: ${oc.select:task.name,null}
