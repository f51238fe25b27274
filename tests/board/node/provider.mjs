// An OpenID Connect provider on loopback. It accepts any password, and prints its URL once it is listening.
//
//   node provider.mjs '{"client": {...}, "users": {"login": {"name": "...", "groups": [...]}}}'

import { once } from "node:events";
import { createServer } from "node:http";

import Provider from "oidc-provider";

const { client, users } = JSON.parse(process.argv[2]);
const server = createServer().listen(0, "127.0.0.1");
await once(server, "listening");
// The host name differs from the board's, so that the browser treats it as cross-site, like a real provider.
const issuer = `http://localhost:${server.address().port}`;

const provider = new Provider(issuer, {
  clients: [client],
  claims: { profile: ["name"], groups: ["groups"] },
  pkce: { required: () => true },
  findAccount: (_context, sub) => ({ accountId: sub, claims: () => ({ sub, ...users[sub] }) }),
  // Skip the consent screen, as a hospital does for its own applications.
  async loadExistingGrant({ oidc }) {
    const grant = new oidc.provider.Grant({ clientId: client.client_id, accountId: oidc.session.accountId });
    grant.addOIDCScope(oidc.params.scope);
    await grant.save();
    return grant;
  },
});
// Block the external font that the default sign-in form loads.
provider.use(async (context, next) => {
  await next();
  context.set("content-security-policy", "default-src 'self' 'unsafe-inline'");
});
server.on("request", provider.callback());
console.log(`Listening at ${issuer}`);
