// Plotly answers the pointer only at a trace's points, so each line gets an unseen twin with a
// point every few pixels. A line's `meta` has its text, and what to add at each of its points.
const figures = JSON.parse(document.getElementById("figures").textContent);

function twin({x, y, meta: [text, ends]}, {xaxis, yaxis}) {
  const dense = {x: [], y: [], customdata: []};
  x.forEach((_, from) => {
    const to = Math.min(from + 1, x.length - 1);
    const pixels = Math.hypot(
      xaxis.d2p(x[to]) - xaxis.d2p(x[from]), yaxis.d2p(y[to]) - yaxis.d2p(y[from]));
    const count = Math.min(Math.ceil(pixels / 5), 200) || 1;
    for (let step = 0; step < count; step++) {
      const share = step / count;
      dense.x.push(x[from] + share * (x[to] - x[from]));
      dense.y.push(y[from] + share * (y[to] - y[from]));
      dense.customdata.push(ends[share < 0.5 ? from : to] ?? "");
    }
  });
  const hovertemplate = "%{meta[0]}%{customdata}<extra></extra>";
  return {...dense, meta: [text], hovertemplate, mode: "lines", opacity: 0, showlegend: false};
}

document.querySelectorAll(".figure").forEach(async (place, index) => {
  const {data, layout} = figures[index];
  const lines = data.filter(trace => trace.meta);
  lines.forEach(line => line.hoverinfo = "skip");
  await Plotly.newPlot(place, data, layout, {displayModeBar: false, responsive: true});
  const twins = lines.map(line => twin(line, place._fullLayout));
  if (twins.length) Plotly.addTraces(place, twins, twins.map((_, position) => position));
});
