// The lines that mark decisions, bans and alerts on a chart, and the bands of its outages.

const TOUCHING = 16;

// Marks that nearly touch share a label, which names them all or else gives their numbers. It never strays towards others.
export function drawMarks(plot, marks, outages, { font, ink }) {
  const { ctx, bbox } = plot;
  const scale = uPlot.pxRatio;
  const pixelOf = (place) => Math.round(plot.valToPos(place, "x", true));
  const inView = (x) => Math.max(bbox.left, Math.min(x, bbox.left + bbox.width));
  ctx.save();
  ctx.fillStyle = `${ink}26`;
  for (const [start, end] of outages.map((edges) => edges.map(pixelOf).map(inView))) ctx.fillRect(start, bbox.top, end - start, bbox.height);

  ctx.strokeStyle = ctx.fillStyle = ink;
  ctx.lineWidth = scale;
  ctx.font = font.replace("11", 11 * scale);
  ctx.textAlign = "center";
  ctx.textBaseline = "bottom";
  ctx.setLineDash([3 * scale, 3 * scale]);
  const groups = [];
  for (const mark of marks.map((each) => ({ ...each, x: pixelOf(each.at) })).sort((one, other) => one.x - other.x)) {
    if (mark.x - groups.at(-1)?.at(-1).x < TOUCHING * scale) groups.at(-1).push(mark);
    else groups.push([mark]);
    ctx.beginPath();
    ctx.moveTo(mark.x, bbox.top - 2 * scale);
    ctx.lineTo(mark.x, bbox.top + bbox.height);
    ctx.stroke();
  }
  groups.forEach((group, place) => {
    const left = place ? (groups[place - 1].at(-1).x + group[0].x) / 2 : 0;
    const right = groups[place + 1] ? (group.at(-1).x + groups[place + 1][0].x) / 2 : ctx.canvas.width;
    const numbers = group.map((mark) => mark.number);
    const labels = [
      group.map((mark) => `${mark.number} ${mark.label}`).join(", "),
      group.length > 1 ? `${Math.min(...numbers)}–${Math.max(...numbers)}` : String(numbers[0]),
    ];
    const label = labels.find((text) => ctx.measureText(text).width + 3 * scale <= right - left);
    if (!label) return;
    const half = ctx.measureText(label).width / 2 + 1.5 * scale;
    ctx.fillText(label, Math.max(left + half, Math.min((group[0].x + group.at(-1).x) / 2, right - half)), bbox.top - 4 * scale);
  });
  ctx.restore();
}
