// Runs before MLflow's own page, and sets what that would keep only after a user's clicks.
(() => {
  // Without these, each link leads back to the view for language-model traces, and a chat panel
  // covers a quarter of the table.
  localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
  localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";

  // A long path in a description would push the rest of the page off the screen.
  document.head.appendChild(document.createElement("style")).textContent =
    ".note-editor-preview-content :is(pre, code) {white-space: pre-wrap; overflow-wrap: anywhere}";

  // It blocks, since the page reads its stored state as soon as this script returns.
  function get(path) {
    const request = new XMLHttpRequest();
    request.open("GET", `ajax-api/2.0/mlflow/${path}`, false);
    request.send();
    return JSON.parse(request.responseText);
  }
  const valueOf = (pairs, key) => pairs?.find(pair => pair.key === key)?.value;

  // MLflow applies a saved view only once. After a reload or Back it shows the stored columns.
  function keepColumns(experiment, key) {
    const {tags} = get(`experiments/get?experiment_id=${experiment}`).experiment;
    const view = JSON.parse(JSON.parse(valueOf(tags, `mlflow.sharedViewState.${key}`)).state);
    const {searchFilter, orderByKey, orderByAsc, ...layout} = view;
    localStorage[`MLflowLocalStorage-1.1-ExperimentPage-["${experiment}"]-ReactComponentState`] =
      JSON.stringify(layout);
  }

  // A run's charts are in alphabetical order, which puts the objective's out of sight.
  function putObjectiveFirst(run) {
    const stored = `MLflowLocalStorage-1.1-RunPage-${run}-model-chartUIState`;
    if (localStorage[stored]) return;
    const {params, metrics} = get(`runs/get?run_id=${run}`).run.data;
    const metricKey = valueOf(params, "objective.metric")?.replace(/[^\w.\- ]/g, "_");
    if (valueOf(metrics, metricKey) === undefined) return;
    localStorage[stored] = JSON.stringify({
      compareRunSections: [{uuid: "objective", name: "Objective", display: true, columns: 1}],
      compareRunCharts: [{
        uuid: "curve", type: "LINE", metricKey, metricSectionId: "objective",
        xAxisKey: "step", lineSmoothness: 0,
      }],
      isAccordionReordered: true,
      autoRefreshEnabled: true,
    });
  }

  function prepare() {
    const table = location.hash.match(/^#\/experiments\/(\d+)\/runs\?.*\bviewStateShareKey=(\w+)/);
    const run = location.hash.match(/^#\/experiments\/\d+\/runs\/(\w+)/);
    try {
      if (table) keepColumns(table[1], table[2]);
      if (run) putObjectiveFirst(run[1]);
    } catch (error) {
      console.warn(error);  // The page then looks as MLflow has it.
    }
  }

  prepare();
  addEventListener("popstate", prepare);
  const pushState = history.pushState.bind(history);
  history.pushState = (...given) => {
    pushState(...given);
    prepare();
  };
})();
