"use strict";
// Saves a plot as a file of its own, with its figure's title and legend, in the light theme's colours on white.
const PNG_SCALE = 400 / 72; // dots an inch, over the SVG's points an inch
const LEGEND = { font: "9px sans-serif", line: 14, margin: 8, mark: 14, gap: 12, ink: "#1c2433" };

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function legendOf(figure, plotWidth) {
  const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: LEGEND.font });
  const nodes = [];
  let [x, y, width] = [LEGEND.margin, LEGEND.line, plotWidth];
  for (const entry of figure.querySelectorAll("h3, .legend li")) {
    const [mark, text] = [entry.querySelector("polygon"), entry.textContent.trim()];
    const indent = mark ? LEGEND.mark : 0;
    const size = indent + ruler.measureText(text).width;
    if (x > LEGEND.margin && x + size > plotWidth - LEGEND.margin) [x, y] = [LEGEND.margin, y + LEGEND.line];
    if (mark) nodes.push(svgElement("g", { transform: `translate(${x + 5} ${y - 3}) scale(0.8)` }, mark.cloneNode()));
    nodes.push(svgElement("text", { x: x + indent, y, fill: LEGEND.ink, style: `font: ${LEGEND.font}` }, text));
    width = Math.max(width, x + size + LEGEND.margin);
    x += mark ? size + LEGEND.gap : plotWidth;
  }
  return { nodes, width, height: nodes.length ? y + LEGEND.margin : 0 };
}

function standalone(plot) {
  const drawn = plot.querySelector("svg");
  const legend = legendOf(plot.closest("figure"), drawn.viewBox.baseVal.width);
  const [width, height] = [legend.width, legend.height + drawn.viewBox.baseVal.height].map(Math.ceil);
  const svg = svgElement(
    "svg",
    { width: `${width}pt`, height: `${height}pt`, viewBox: `0 0 ${width} ${height}` },
    svgElement("rect", { width, height, fill: "#ffffff" }),
    ...legend.nodes,
    svgElement("g", { transform: `translate(0 ${legend.height})` }, ...drawn.cloneNode(true).children),
  );
  const url = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  return { url, width, height };
}

async function asPng({ url, width, height }) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const canvas = Object.assign(document.createElement("canvas"), { width: width * PNG_SCALE, height: height * PNG_SCALE });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "#ffffff" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/png");
}

async function savePlot(plot, suffix) {
  const file = standalone(plot);
  const words = [plot.closest("section").id, plot.closest("figure").querySelector("h3")?.textContent, plot.dataset.name];
  const name = words.join(" ").toLowerCase().match(/[a-z0-9]+/g).join("-").slice(0, 100);
  const href = suffix === "png" ? await asPng(file) : file.url;
  Object.assign(document.createElement("a"), { href, download: `${name}.${suffix}` }).click();
}

for (const button of document.querySelectorAll("[data-save]")) {
  button.addEventListener("click", () => savePlot(button.closest(".plot"), button.dataset.save));
}
