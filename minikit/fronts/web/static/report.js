// Shows the report that the fragment names. A plain link could not send the token.

import { send } from "./api.js";
import { h } from "./dom.js";

try {
  const [collection, id] = location.hash.slice(1).split("/").map(encodeURIComponent);
  const response = await send(`api/${collection}/${id}/report`);
  const url = URL.createObjectURL(await response.blob());
  document.body.append(
    h("iframe", { title: "Report", sandbox: "allow-same-origin", src: url }),
    h("a.save", { href: url, download: `report-${id}.html` }, "Save"),
  );
} catch (error) {
  document.body.append(h("p.error", error.message));
}
