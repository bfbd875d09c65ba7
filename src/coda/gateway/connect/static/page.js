// A browser cannot send a key when it opens a page, so the page is fetched again with one.
const form = document.querySelector("form");

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const complain = (text) => (form.querySelector("[role=alert]").textContent = text);
  const key = form.querySelector("input").value.trim();
  if (!/^[!-~]+$/.test(key)) return complain("A key has no spaces, and only ASCII characters.");
  // Unlike fetch, this parses the answer without passing a string to the page's HTML parser.
  const request = new XMLHttpRequest();
  request.open("GET", location.href);
  request.responseType = "document";
  request.setRequestHeader("Accept", "text/html");
  request.setRequestHeader("Authorization", `Bearer ${key}`);
  request.onerror = () => complain("The gateway does not answer.");
  request.onload = () => {
    const page = request.response;
    if (request.status !== 200) return complain(`There are no settings (HTTP ${request.status}).`);
    if (!page.querySelector("form").hidden) return complain("The key is wrong.");
    document.querySelector("main").replaceWith(page.querySelector("main"));
    form.remove();
  };
  request.send();
});
