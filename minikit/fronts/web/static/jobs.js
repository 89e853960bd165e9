// Starts the jobs' page, follows the address, and joins each control to its request.

import { get, post, send } from "./api.js";
import { byId, counted, h, soon } from "./dom.js";
import { JobForm } from "./job-form.js";
import { Job, STATES, drawNoJob, shownStatus } from "./job.js";
import { complain, guarded, showConnection } from "./notices.js";
import * as panels from "./panels.js";
import { Place } from "./place.js";
import { Sidebar } from "./sidebar.js";

let current = null; // the job that is shown; null while the form is

const sidebar = new Sidebar({
  load: async () => (await get("api/jobs")).jobs.map((job) => ({ ...job, status: shownStatus(job), modified: job.created })),
  link: "#j=",
  states: STATES,
  empty: "Jobs appear here.",
});
const place = new Place(byId("scroller"), byId("timeline"), byId("latest"));
const form = new JobForm((id) => (location.hash = `j=${id}`));

const jobHost = {
  listChanged: soon(() => sidebar.refresh(), 200),
  redrawing: () => place.open(`job:${current.id}`),
  continued: followAddress,
  gone() {
    history.replaceState(null, "", location.pathname);
    followAddress();
    complain(new Error("That job is not here; old ones are cleared. Choose one from the list, or submit a new one."));
  },
};

function followAddress() {
  const id = new URLSearchParams(location.hash.slice(1)).get("j") ?? "";
  current?.close();
  place.open(`job:${id}`);
  drawNoJob(id ? "Job" : "New job");
  complain(null);
  showConnection("");
  current = id ? new Job(id, jobHost) : null;
  form.setShown(!id);
  if (id) byId("scroller").focus({ focusVisible: false });
  sidebar.select(id);
}

/** As bytes, since a patch need not be UTF-8. */
const patchOf = async (job) => (await send(`${job.base}/patch`)).blob();

const showNoChanges = (job) => panels.show("Changes", [h("p", "This job's patch is empty."), job.leftOut]);

async function showPatch(job) {
  const patch = await patchOf(job);
  if (!patch.size) return showNoChanges(job);
  const cards = await panels.diffCards(await patch.text());
  const advice = h("p.quiet", "Download the patch, then run ", h("code", `git apply ${patchName(job)}`), " in your folder.");
  panels.show(`Changes to ${counted(cards.length, "file")}`, [advice, job.leftOut, ...cards], { wide: true });
}

const patchName = (job) => `job-${job.id}.patch`;

async function downloadPatch(job) {
  const patch = await patchOf(job);
  if (!patch.size) return showNoChanges(job);
  const url = URL.createObjectURL(patch);
  h("a", { href: url, download: patchName(job) }).click();
  URL.revokeObjectURL(url);
}

function confirmCancel(job) {
  const advice = h("p", "It stops, and cannot be started again.");
  panels.confirm("Cancel this job?", [advice], "Cancel it", guarded(() => job.cancel()));
}

function confirmDelete(job) {
  const remove = async () => {
    await send(job.base, { method: "DELETE" });
    startAfresh();
    await sidebar.refresh();
  };
  panels.confirm("Delete this job?", [h("p", "Its copy, its patch and its report go for good.")], "Delete it", guarded(remove));
}

async function carryOn(job) {
  await post(`${job.base}/continue`);
  followAddress(); // The job's stream was closed at its end.
}

function submitAgain(job) {
  const fill = () => {
    form.fill(job.request);
    startAfresh();
  };
  if (!form.task.trim()) return fill();
  panels.confirm("Replace your draft?", [h("p.prose", form.task)], "Replace it", fill);
}

function startAfresh() {
  location.hash = "";
  form.setShown(true);
}

const clicks = {
  new: startAfresh,
  changes: showPatch,
  download: downloadPatch,
  cancel: confirmCancel,
  delete: confirmDelete,
  continue: carryOn,
  again: submitAgain,
};
for (const [id, action] of Object.entries(clicks)) {
  const act = guarded(() => action(current));
  byId(id).addEventListener("click", ({ detail: clickCount }) => clickCount > 1 || act());
}

addEventListener("hashchange", followAddress);
followAddress();
sidebar.refresh();
