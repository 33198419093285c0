// Writes a request as a curl command and as a Python program.

function quoteShellWord(text) {
  return /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}

export function formatCurl(url, fileName, hasToken) {
  const lines = [`curl --data-binary ${quoteShellWord(`@${fileName}`)}`];
  if (hasToken) lines.push('-H "Authorization: Bearer $TOKEN"');
  return [...lines, quoteShellWord(url)].join(" \\\n  ");
}

/** A JSON string, number or list of strings is also a Python literal. */
export function formatPython(model, options, fileName, hasToken, grpcPort) {
  const keywords = Object.entries({ model, ...options }).map(
    ([name, value]) => `        ${name}=${JSON.stringify(value)},`,
  );
  const settings = [JSON.stringify(`${location.hostname}:${grpcPort}`)];
  if (location.protocol === "https:") settings.push("tls=True");
  if (hasToken) settings.push('token=os.environ["TOKEN"]');
  return [
    ...(hasToken ? ["import os"] : []),
    "from framelane import Client",
    "",
    `with Client(${settings.join(", ")}) as client:`,
    "    (result,) = client.infer(",
    `        [${JSON.stringify(fileName)}],`,
    ...keywords,
    "    )",
    "print(result.to_dict())",
  ].join("\n");
}
