// Asks for a tick whenever less than this is waiting to be heard. More would delay the controls.
const AHEAD_SECONDS = 0.3;

const byId = (id) => document.getElementById(id);
const state = await (await fetch("state")).json();
let changes = {};
let context = null;

if (state.prompts) {
  const select = Object.assign(document.createElement("select"), { id: "prompt" });
  select.append(...state.prompts.map((name) => new Option(name || "Anything", name)));
  byId("prompt").replaceWith(select);
}
document.querySelectorAll("[data-name]").forEach(connect);
byId("play").disabled = false;
byId("play").addEventListener("click", () => (context ? stop() : play()));

function connect(row) {
  const name = row.dataset.name;
  const inputs = [...row.querySelectorAll("input, select")];
  const show = (value) => {
    const points = [value].flat();
    inputs.forEach((input, place) => {
      if (input.type === "checkbox") input.checked = value;
      else input.value = points[Math.min(place, points.length - 1)] ?? input.defaultValue;
    });
    row.querySelector("output")?.replaceChildren(value == null ? "off" : points.map((x) => x.toFixed(2)).join(" "));
  };
  const set = (value) => {
    changes[name] = value;
    byId("error").textContent = "";
    show(value);
  };
  row.hidden = name in state.missing;
  show(state.settings[name]);
  // A prompt is sent when it is complete, and a slider as it moves.
  row.addEventListener(inputs[0].type === "range" ? "input" : "change", () => {
    const values = inputs.map(valueOf);
    if (inputs[0].reportValidity()) set(values.length > 1 ? values : values[0]);
  });
  row.querySelector("button")?.addEventListener("click", () => set(null));
}

function valueOf(input) {
  if (input.type === "checkbox") return input.checked;
  return ["range", "number"].includes(input.type) ? input.valueAsNumber : input.value;
}

function stop() {
  context.close();
  context = null;
  byId("play").textContent = "Play";
  byId("status").textContent = "Stopped";
  byId("level").value = 0;
}

async function play() {
  const own = (context = new AudioContext({ sampleRate: state.rate }));
  byId("play").textContent = "Stop";
  byId("status").textContent = "Starting";
  byId("error").textContent = "";
  // In whole samples, so that one tick ends exactly where the next begins.
  let next = 0, ticks = 0, gaps = 0;
  try {
    while (context === own) {
      if (next / state.rate - own.currentTime > AHEAD_SECONDS) {
        await new Promise((wake) => setTimeout(wake, 10));
        continue;
      }
      const body = JSON.stringify(changes);
      changes = {};
      const answer = await fetch("tick", { method: "POST", body });
      if (!answer.ok) throw new Error(await answer.text());
      const samples = new Float32Array(await answer.arrayBuffer());
      if (context !== own) return;
      if (next / state.rate <= own.currentTime) {
        gaps += ticks > 0;
        next = Math.ceil((own.currentTime + AHEAD_SECONDS / 3) * state.rate);
      }
      next += schedule(own, samples, next / state.rate);
      const speed = Number(answer.headers.get("X-Speed"));
      const advice = gaps && speed < 1 ? ". Try a shorter --loop or a lower --depth." : "";
      byId("status").textContent = `Tick ${++ticks}, ${speed.toFixed(1)}x real time, gaps: ${gaps}${advice}`;
      byId("place").value = answer.headers.get("X-Place");
      byId("level").value = samples.reduce((peak, x) => Math.max(peak, Math.abs(x)), 0);
    }
  } catch (error) {
    byId("error").textContent = error instanceof TypeError ? "The player has stopped running." : error.message;
    if (context === own) stop();
  }
}

function schedule(own, samples, when) {
  const length = samples.length / state.channels;
  const buffer = own.createBuffer(state.channels, length, state.rate);
  for (let channel = 0; channel < state.channels; channel++) {
    buffer.copyToChannel(samples.subarray(channel * length, (channel + 1) * length), channel);
  }
  const source = new AudioBufferSourceNode(own, { buffer });
  source.connect(own.destination);
  source.start(when);
  return length;
}
