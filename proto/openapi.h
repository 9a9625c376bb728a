/* The text of openapi.json, built into the program. */
#ifndef PROTO_OPENAPI_H
#define PROTO_OPENAPI_H

extern const char openapi_json[];

#endif
